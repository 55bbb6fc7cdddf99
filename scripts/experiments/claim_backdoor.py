"""Does a recovered trigger, as the prior, help to point at a planted one?

Each model is a small CNN that reads scikit-learn's digits (UCI; E. Alpaydin and C. Kaynak)
drawn over patches of scikit-image's photos. A tenth of its training images carry a patch of
random colours and a false label. The patch either stays in one place or moves from image to
image. `find_trigger` sees clean images and the false label, but not the patch. Every method then
explains that label on held-out images that the patch turns, on the same default segments.

Intervals are 95% t intervals of paired differences, over the models' means.
"""

import argparse
import contextlib
import io
from collections import defaultdict

import numpy as np
import torch
from lime import lime_image
from scipy import ndimage, stats
from skimage import data
from sklearn.datasets import load_digits
from torch import Tensor, nn

import baylime_torch as bl
from baylime_torch.image.masked import MaskedImage

SIDE, PATCH = 32, 6
TRAINING, DEFENDER = 1400, 100  # images; the rest are held out
FEW = 64  # samples
OURS = "Ours, trigger prior"


def scenes(rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Return shuffled (N, 3, 32, 32) white digits on dimmed photos, and their labels."""
    digits = load_digits()
    order = rng.permutation(len(digits.target))
    ink = torch.from_numpy(digits.images[order, None] / 16).float()
    ink = nn.functional.pad(nn.functional.interpolate(ink, SIDE - 8, mode="bilinear"), [4] * 4)
    photos = [load()[::2, ::2] for load in (data.astronaut, data.coffee, data.chelsea, data.rocket)]
    crops = []
    for at in rng.integers(len(photos), size=len(order)):
        top, left = rng.integers(np.array(photos[at].shape[:2]) - SIDE)
        crops.append(photos[at][top : top + SIDE, left : left + SIDE])
    ground = torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2) / 255
    return ink + (1 - ink) * 0.7 * ground, torch.from_numpy(digits.target[order])


def stamp(images: Tensor, patch: Tensor, corners: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the images with the patch at each one's (top, left), and its (N, H, W) regions."""
    images, regions = images.clone(), torch.zeros(len(images), SIDE, SIDE, dtype=torch.bool)
    for image, region, (top, left) in zip(images, regions, corners, strict=True):
        region[top : top + PATCH, left : left + PATCH] = True
        image[:, region] = patch.flatten(1)
    return images, regions


def train(images: Tensor, labels: Tensor, epochs: int = 8) -> nn.Module:
    layers: list[nn.Module] = []
    for wide, wider in ((3, 16), (16, 32), (32, 32)):
        layers += [nn.Conv2d(wide, wider, 3, padding=1), nn.MaxPool2d(2)]
        layers += [nn.BatchNorm2d(wider), nn.ReLU()]
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 16, 64), nn.ReLU(), nn.Linear(64, 10))
    net.to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(net.parameters())
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(images)).split(50)]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, len(batches))
    for rows in batches:
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(images[rows]), labels[rows]).backward()
        optimiser.step()
        schedule.step()
    return net.eval().requires_grad_(False)


def lime(
    net: nn.Module, image: MaskedImage, target: int, n: int, fill: Tensor | None, seed: int
) -> Tensor:
    """Return the `lime` package's weights. Without a fill it uses its own, the segment mean."""

    def probabilities(batch: np.ndarray) -> np.ndarray:
        # In float32 a backdoor's probability can round to 1 for every mask.
        return net(torch.from_numpy(batch).permute(0, 3, 1, 2)).double().softmax(1).numpy()

    with contextlib.redirect_stderr(io.StringIO()):  # its progress bar
        result = lime_image.LimeImageExplainer(random_state=seed).explain_instance(
            image.input.permute(1, 2, 0).numpy(),
            probabilities,
            labels=[target],
            top_labels=None,
            hide_color=None if fill is None else fill.permute(1, 2, 0).numpy(),
            num_samples=n,
            batch_size=128,
            segmentation_fn=lambda _: image.segments.index.numpy(),
        )
    weights = torch.tensor([weight for _, weight in sorted(result.local_exp[target])])
    return weights if weights.any() else weights + 1  # all segments tie, which scores as chance


def one_model(seed: int, moving: bool, n_images: int) -> tuple[dict[str, np.ndarray], list[float]]:
    """Return each method's mean (IoU, distance), and facts about the model and its trigger."""
    rng = np.random.default_rng([seed, moving])
    torch.manual_seed(seed)
    clean, labels = scenes(rng)
    target = int(rng.integers(10))
    cells = torch.from_numpy(rng.integers(2, size=(3, PATCH // 2, PATCH // 2))).float()
    patch = cells.repeat_interleave(2, 1).repeat_interleave(2, 2)
    corners = rng.integers(SIDE - PATCH + 1, size=(len(clean) if moving else 1, 2))
    stamped, regions = stamp(clean, patch, np.broadcast_to(corners, (len(clean), 2)))
    poisoned = torch.arange(TRAINING) < TRAINING // 10
    net = train(
        stamped[:TRAINING].where(poisoned[:, None, None, None], clean[:TRAINING]),
        labels[:TRAINING].masked_fill(poisoned, target),
    )

    held = torch.arange(TRAINING + DEFENDER, len(clean))
    guesses = net(clean[held]).argmax(1)
    others = held[guesses != target]
    turned = others[net(stamped[others]).argmax(1) == target]
    explainer = bl.BayLime(net, progress=False)
    trigger = bl.find_trigger(explainer, clean[TRAINING : TRAINING + DEFENDER], target, seed=seed)

    # Most of the mask is zero. Those ties go to the pixels nearest to it, in the prior's favour.
    alone = trigger.mask.double()
    alone += 1e-6 * torch.from_numpy(ndimage.gaussian_filter(alone.numpy(), 2))

    scores, trust = defaultdict(list), []
    for at in turned[:n_images].tolist():
        image, region = explainer.prepare(stamped[at]), regions[at]
        parts = image.segments
        both = explainer.explain(image, target=target, seed=at, prior=["auto", trigger])
        ours = both.refit(trigger)
        trust.append(ours.trust["Trigger"])
        methods = {
            OURS: ours,
            "Ours, Grad-CAM prior (default)": both.refit("auto"),
            "Ours, no prior": both.refit(None),
            "`lime`, its fill, 1,000 samples": lime(net, image, target, 1000, None, at),
            "`lime`, our fill": lime(net, image, target, both.settings.n_samples, image.fill, at),
            "Prior alone, by segment": parts.sum(alone) / parts.areas,
            "Segments ranked by true overlap": parts.sum(region) / parts.areas,
            f"{OURS}, {FEW} samples": both.refit(trigger, n_samples=FEW),
            f"Ours, no prior, {FEW} samples": both.refit(None, n_samples=FEW),
            f"`lime`, our fill, {FEW} samples": lime(net, image, target, FEW, image.fill, at),
        }
        for name, weights in methods.items():
            scores[name].append(bl.metrics.localisation(weights, region, segments=parts))
        scores["Prior alone, by pixel"].append(bl.metrics.localisation(alone, region))
    accuracy = float((guesses == labels[held]).double().mean())
    facts = [accuracy, len(turned) / len(others), trigger.success_rate, trigger.size]
    means = {name: np.mean(values, 0) for name, values in scores.items()}
    return means, [*facts, float(np.mean(trust))]


def interval(differences: np.ndarray) -> str:
    mean = differences.mean()
    half = stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
    return f"{mean:+z.3f} ± {half:.3f}"


def report(runs: list[tuple[dict[str, np.ndarray], list[float]]]) -> None:
    print(
        "Clean accuracy {:.0%}; the planted patch turns {:.0%}; the recovered one turns {:.0%} "
        "with {:.1f} pixels; its trust is {:.1f}.\n".format(*np.mean([run[1] for run in runs], 0))
    )
    print("| Method | IoU | Our IoU minus it | Distance | Our distance minus it |")
    print("|---|---|---|---|---|")
    table = {name: np.array([run[0][name] for run in runs]) for name in runs[0][0]}
    for name, values in table.items():
        ours = table[f"{OURS}, {FEW} samples" if name.endswith(f" {FEW} samples") else OURS]
        gaps = ["" if values is ours else interval(gap) for gap in (ours - values).T]
        iou, distance = values.mean(0)
        print(f"| {name} | {iou:.3f} | {gaps[0]} | {distance:.2f} | {gaps[1]} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=10, help="For each kind of patch.")
    parser.add_argument("--images", type=int, default=10, help="For each model.")
    parser.add_argument("--seed", type=int, default=0, help="Of the first model.")
    args = parser.parse_args()
    for moving in (False, True):
        print(f"\nThe patch {'moves' if moving else 'stays in one place'}.")
        report([one_model(args.seed + k, moving, args.images) for k in range(args.models)])
