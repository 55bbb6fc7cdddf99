"""Small planted models whose true explanation is known, and the oracle that finds it."""

import itertools
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision import transforms as T

import baylime_torch as bl

SIZE = 32


def cells(size=SIZE, per_side=4):
    """A label map of square cells, numbered along the rows."""
    steps = torch.arange(size) * per_side // size
    return steps[:, None] * per_side + steps


def noise(*shape, seed=0):
    return torch.rand(shape or (3, SIZE, SIZE), generator=torch.Generator().manual_seed(seed))


def picture(cell=5, seed=0, size=SIZE):
    """A dim PIL image with one red cell of 16."""
    pixels = (noise(size, size, 3, seed=seed) * 60).byte()
    pixels[cells(size) == cell] = torch.tensor([255, 0, 0], dtype=torch.uint8)
    return Image.fromarray(pixels.numpy())


def tensor(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


class RedDetector(nn.Module):
    """Class 1's logit grows with the red area, wherever it is. Class 0's is constant."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng([]):
            self.conv, self.fc = nn.Conv2d(3, 2, 1), nn.Linear(2, 2)
        self.norm, self.act = nn.BatchNorm2d(2), nn.ReLU(inplace=True)
        with torch.no_grad():
            self.conv.weight.copy_(torch.tensor([[1.0, -1, -1], [0, 0, 0]]).view(2, 3, 1, 1))
            self.conv.bias.copy_(torch.tensor([-0.5, 0]))
            self.fc.weight.copy_(torch.tensor([[0.0, 0], [128, 0]]))
            self.fc.bias.copy_(torch.tensor([0.0, -2]))
        self.eval()

    def forward(self, x):
        return self.fc(self.act(self.norm(self.conv(x))).mean((2, 3)))


def red_classifier():
    """A factory for `--model toys:red_classifier`."""
    return bl.Classifier(RedDetector(), labels=["plain", "red"])


def seeded(build, seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return build().eval()


def small_classifier():
    """An untrained ten-class CNN on 64-pixel crops: a quick stand-in for a pretrained model."""
    net = seeded(
        lambda: nn.Sequential(
            *(nn.Conv2d(3, 8, 5, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 3, 2)),
            *(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)),
        )
    )
    steps = [T.Resize(64), T.CenterCrop(64), T.ToTensor(), T.Normalize([0.5] * 3, [0.1] * 3)]
    return bl.Classifier(net, preprocess=T.Compose(steps), returns="logits")


class SmallHead(nn.Module):
    """The small classifier's map of features, under the head of another kind of model."""

    def __init__(self, task):
        super().__init__()
        self.body, self.task = small_classifier().net[:5], task

    def forward(self, x):
        maps = self.body(x)
        pooled = maps.mean((2, 3))
        if self.task == "detection":
            logits = pooled[:, :6].view(-1, 2, 3) + 4 * torch.eye(2, 3).to(x)
            return {"logits": logits, "pred_boxes": pooled[:, 8:].view(-1, 2, 4).sigmoid()}
        return {"out": 4 * maps[:, :2] - maps[:, 2:3]} if self.task == "segmentation" else pooled


def _small(task, labels=("dog", "cat")):
    steps = [T.Resize((64, 64)), T.ToTensor(), T.Normalize([0.5] * 3, [0.1] * 3)]
    net = SmallHead(task).eval()
    return bl.Classifier(net, preprocess=T.Compose(steps), task=task, labels=labels)


small_detector = partial(_small, "detection")
small_segmenter = partial(_small, "segmentation")
small_embedder = partial(_small, "embedding", None)


def mask_model(function, labels):
    """A model of an image of ones under a zero fill: class 1's log-odds is function(masks)."""
    members = nn.functional.one_hot(labels.flatten()).double()

    def model(x):
        score = function(x[:, 0].flatten(1).double().cpu() @ members / members.sum(0))
        return torch.stack([torch.zeros_like(score), score], 1) + 5

    return model


def exact_weights(function, size, width=0.25):
    """The definition: kernel-weighted least squares over all masks, in NumPy."""
    z = np.array(list(itertools.product([0.0, 1.0], repeat=size)))
    root = np.exp(-((1 - np.sqrt(z.mean(1))) ** 2) / (4 * width**2))
    y = function(torch.from_numpy(z)).numpy()
    design = np.c_[z, np.ones(len(z))] * root[:, None]
    return torch.from_numpy(np.linalg.lstsq(design, y * root, rcond=None)[0][:-1])


def quick(model, image=None, *, explain=(), **options):
    """Explain a picture on 16 cells with few samples."""
    image = tensor(picture()) if image is None else image
    arguments = {"segments": cells(), "n_samples": 64} | dict(explain)
    return bl.BayLime(model, **{"fill": "black"} | options).explain(image, **arguments)
