"""Priors from gradients, heat maps and earlier explanations."""

from functools import partial

import captum.attr
import pytest
import timm
import torch
import torchvision
from torch import nn
from torchvision import transforms as T
from toys import RedDetector, cells, noise, picture, quick, seeded, tensor

import baylime_torch as bl
from baylime_torch.priors import gradients

SMALL = {"num_classes": 5}
SWIN = {"embed_dim": 16, "depths": (1, 1), "num_heads": (1, 2), "window_size": 4}
VIT = {"img_size": 64, "embed_dim": 16, "depth": 2, "num_heads": 2}


def hugging_face(name, **config):
    import transformers

    config = getattr(transformers, f"{name}Config")(num_labels=5, **config)
    return getattr(transformers, f"{name}ForImageClassification")(config)


FAMILIES = {
    "resnet": (lambda: timm.create_model("test_resnet", **SMALL), "layer4", (2, 2)),
    "convnext": (lambda: timm.create_model("test_convnext", **SMALL), "norm_pre", (2, 2)),
    "1x1 head": (lambda: timm.create_model("mobilenetv3_small_050", **SMALL), "blocks", (2, 2)),
    "vit": (lambda: timm.create_model("vit_tiny_patch16_224", **VIT), "blocks.1.norm1", (4, 4)),
    "registers": (
        lambda: timm.create_model("vit_tiny_patch16_224", **VIT, reg_tokens=4),
        "blocks.1.norm1",
        (4, 4),
    ),
    "swin": (
        lambda: timm.create_model("swin_tiny_patch4_window7_224", img_size=64, **SWIN),
        "norm",
        (8, 8),
    ),
    "squeezenet": (lambda: torchvision.models.squeezenet1_1(**SMALL), "classifier.2", (3, 3)),
    "hugging face vit": (
        lambda: hugging_face(
            "ViT", image_size=64, hidden_size=16, num_hidden_layers=2, num_attention_heads=2
        ),
        "1.layernorm_before",
        (4, 4),
    ),
}


def cam_of(net, x, target):
    explainer = bl.BayLime(net)
    with explainer.playing(explainer.prepare(x, segments=4), [target]) as game:
        return gradients.gradcam_layer(game), gradients.gradcam(game, 0)


@pytest.mark.parametrize("family", FAMILIES)
def test_gradcam_finds_the_layer_and_matches_its_formula(family):
    build, name, grid = FAMILIES[family]
    net, x = seeded(build), noise(3, 64, 64) * 4 - 2
    layer, cam = cam_of(net, x, 1)
    assert layer.name.endswith(name) and layer.grid == grid

    kept = []
    net.get_submodule(layer.name).register_forward_hook(lambda _, __, out: kept.append(out))
    logits = net(x[None])
    logits = getattr(logits, "logits", logits)[0].double()
    (gradient,) = torch.autograd.grad(logits.softmax(0)[1].logit(), kept)
    cell_count = grid[0] * grid[1]
    features, gradient = (
        t[0].flatten(0, -2)[-cell_count:] if layer.channels_last else t[0].flatten(1).T
        for t in (kept[0], gradient)
    )
    expected = (features @ gradient.mean(0)).view(grid).detach()
    torch.testing.assert_close(cam, expected, atol=1e-3 * expected.abs().max(), rtol=0)


class Tokens(nn.Module):
    """Finds red with patch tokens that the class token then averages."""

    def __init__(self):
        super().__init__()
        self.norm, self.last = nn.LayerNorm(3), nn.LayerNorm(3)

    def forward(self, x):
        patches = nn.functional.avg_pool2d(x, 8).flatten(2).mT + torch.tensor([0, 0.5, 0])
        tokens = self.norm(torch.cat([patches[:, :1] * 0, patches], 1))
        pooled = tokens + tokens[:, 1:].mean(1, keepdim=True)
        return self.last(pooled)[:, 0] * 5


def test_gradcam_places_tokens_on_a_non_square_grid():
    x = torch.zeros(3, 24, 40)
    x[0, 8:16, 24:32] = 1
    layer, cam = cam_of(Tokens(), x, 0)
    assert (layer.name, cam.shape) == ("norm", (3, 5)) and cam.argmax() == 1 * 5 + 3


def test_integrated_gradients_add_up_to_the_change_in_log_odds(device):
    result = quick(RedDetector(), prior="integrated_gradients", device=device)
    torch.testing.assert_close(
        result.prior.values[0], 4 * torch.eye(16).double()[5], atol=0.05, rtol=0
    )
    assert result.model_calls == quick(RedDetector(), prior=None, device=device).model_calls + 48


def hot(size, cell=5):
    return (cells(size) == cell).float()


def sources(net):
    return {
        "gradcam": "gradcam",
        "Captum class": captum.attr.InputXGradient,
        "DeepLift class": captum.attr.DeepLift,
        "Captum instance": captum.attr.Saliency(net),
        "Captum layer": captum.attr.LayerGradCam(net, net.act),
        "with arguments": partial(
            captum.attr.Occlusion(net).attribute, sliding_window_shapes=(3, 8, 8), strides=8
        ),
        "coarse map": hot(4),
        "fine map": hot(400).numpy(),
        "attribution": hot(32).expand(1, 3, 32, 32),
        "channels last": hot(64)[..., None].expand(64, 64, 3).numpy(),
        "per segment": torch.eye(16)[5],
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", sources(RedDetector()))
def test_every_source_points_at_the_planted_cell(kind):
    net = RedDetector().train()
    result = quick(net, prior=sources(net)[kind])
    assert result.prior.values[0].argmax() == 5 and next(iter(result.trust.values())) > 2
    assert net.training and net.norm.num_batches_tracked == 0


def test_several_priors_each_get_their_trust():
    result = quick(RedDetector(), prior={"right": hot(32), "wrong": hot(32, cell=9)})
    assert result.trust["right"] > 5 > abs(result.trust["wrong"])
    assert "trust in right" in repr(result)
    listed = quick(RedDetector(), prior=["gradcam", hot(32), hot(4)])
    assert list(listed.trust) == ["gradcam", "heatmap", "heatmap_2"]
    assert listed.refit("gradcam").weights.equal(quick(RedDetector()).weights)
    with pytest.raises(ValueError, match="needs the model"):
        listed.refit("integrated_gradients")


def test_an_earlier_explanation_carries_over_to_other_segments():
    earlier = quick(RedDetector())
    finer = cells(32, 8)
    result = quick(
        RedDetector(), tensor(picture(seed=1)), prior=earlier, explain={"segments": finer}
    )
    inside = finer[cells() == 5].unique()
    torch.testing.assert_close(result.prior.values[0][inside], (earlier.weights[5] / 4).expand(4))
    assert result.trust["Explanation"] > 5


@pytest.mark.parametrize("scale", [1, 2])
def test_a_map_of_the_whole_photo_is_cropped_like_the_photo(scale):
    model = bl.Classifier(RedDetector(), preprocess=T.Compose([T.CenterCrop(32), T.ToTensor()]))
    wide = nn.functional.pad(tensor(picture()), (24, 24))
    heat = nn.functional.pad(hot(32), (24, 24))[::scale, ::scale]
    values = quick(model, wide, prior=heat).prior.values[0]
    assert values[5] > 0.85 * values.sum()


def test_query_only_models_get_no_prior_unless_asked():
    def model(x):
        return RedDetector()(x).detach()

    assert quick(model).prior is None
    for prior in ("gradcam", "integrated_gradients"):
        with pytest.raises(ValueError, match="prior=None"):
            quick(model, prior=prior)


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (torch.ones(1, 1, 192), "not a map"),
        (hot(32) * torch.nan, "NaN"),
        (3.0, "no prior"),
        (captum.attr.Occlusion, "needs sliding_window_shapes"),
        (captum.attr.LayerGradCam, "needs layer"),
        (captum.attr.NoiseTunnel, "Give an instance"),
    ],
)
def test_bad_priors_are_named(prior, message):
    with pytest.raises(ValueError, match=message):
        quick(RedDetector(), prior=prior)
