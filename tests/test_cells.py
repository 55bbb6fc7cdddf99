"""Reading a network cell by cell, and its rival classes, through the explainer."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from torch import nn
from toys import cells, exact_weights, noise, seeded

import baylime_torch as bl
from baylime_torch.bayes.proxy import fit_proxy
from baylime_torch.bayes.samples import Cells, Geometry, Rivals, Samples
from baylime_torch.bayes.selection import ridge
from baylime_torch.games.designs import paired_masks

IMAGE, SEGMENTS = noise(3, 24, 24), cells(24, 6)


class Local(nn.Module):
    """Twelve classes. Each of 6 x 6 cells sees its own segment and the eight around it."""

    def __init__(self, head="mean", convolution=nn.Conv2d):
        super().__init__()
        self.first, self.second = convolution(3, 8, 4, 4), convolution(8, 24, 3, padding=1)
        self.act, self.fc, self.head = nn.ReLU(), nn.Linear(24, 12), head

    def features(self, x):
        return self.act(self.second(3 * self.first(x).tanh()).mul(4).sin())

    def forward(self, x):
        maps = self.features(x).flatten(2)
        pooled = {"mean": 40 * maps.mean(2), "max": 3 * maps[:, :, ::5].amax(2)}
        pooled["gated"] = pooled["mean"] * (pooled["mean"][:, :1] - 12).sigmoid()
        return self.fc(pooled[self.head])


@cache
def local(head="mean"):
    return seeded(lambda: Local(head))


def explain(net=None, *, cells=True, device=None, **options):
    lime = bl.BayLime(net or local(), prior=None, fill="black", cells=cells, device=device)
    return lime.explain(IMAGE, segments=SEGMENTS, **options)


@cache
def converged(head):
    masks, net = paired_masks(2**15, 36, 99), local(head)
    with torch.no_grad():
        target = net(IMAGE[None]).argmax()
        outputs = [net(IMAGE * z[:, None, SEGMENTS]).softmax(1) for z in masks.split(2048)]
    kernel = (-((1 - masks.double().mean(1).sqrt()) ** 2) / 0.125).exp()
    return ridge(masks, torch.cat(outputs)[:, target], kernel)


def errors(head, **options):
    truth = converged(head)
    found = [explain(local(head), seed=seed, n_samples=144, **options) for seed in range(6)]
    covered = torch.cat([(ex.weights - truth).abs() <= 1.96 * ex.std for ex in found])
    error = np.mean([(ex.weights - truth).norm() / truth.norm() for ex in found])
    return error, float(covered.double().mean())


def test_cells_cut_the_error_and_their_intervals_hold():
    (error, coverage), (single, _) = errors("mean"), errors("mean", cells=False)
    assert error < 0.7 * single and 0.9 < coverage < 0.995


@pytest.mark.parametrize("head", ["max", "gated"])
def test_cells_that_mislead_do_no_harm(head):
    (error, coverage), (single, _) = errors(head), errors(head, cells=False)
    assert error < 1.05 * single and 0.9 < coverage < 0.998


def test_cells_are_the_class_activation_maps_of_the_masked_images():
    samples, net = explain(n_samples=16, target=3).samples, local()
    with torch.no_grad():
        batch = IMAGE * samples.masks[:, None, SEGMENTS]
        directions = net.fc.weight[3] - net.fc.weight[samples.rivals.classes]
        expected = net.features(batch).flatten(2).mT @ directions.T
        logits = net(batch).double()
    read = samples.cells.values[..., :-1].float()
    assert samples.cells.grid == (6, 6)
    torch.testing.assert_close(read / read.norm(), expected / expected.norm(), atol=3e-4, rtol=0)
    against = samples.scores[:, None] - samples.rivals.shares[:, :-1]
    torch.testing.assert_close(
        against, logits[:, 3:4] - logits[:, samples.rivals.classes], atol=0.02, rtol=0
    )


def test_the_default_count_depends_on_whether_cells_are_read():
    assert explain().settings.n_samples == 256
    for ex in (explain(cells=False), explain(lambda x: local()(x).detach())):
        assert ex.settings.n_samples == 512 and ex.samples.cells is None and ex.samples.rivals


def test_a_saved_file_refits_and_extends_like_a_longer_run(tmp_path):
    explain(n_samples=128).save(tmp_path / "a.baylime")
    loaded, longer = bl.load(tmp_path / "a.baylime"), explain(n_samples=200)
    assert loaded.refit().weights.equal(loaded.weights)
    extended = bl.BayLime(local()).extend(loaded, IMAGE, 72)
    torch.testing.assert_close(extended.weights, longer.weights, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        longer.refit(n_samples=128).weights, loaded.weights, atol=1e-4, rtol=0
    )


def test_several_targets_each_have_their_cells_at_no_further_call():
    targets = [3, 5, bl.Contrast(3, 5)]
    for together, target in zip(explain(target=targets, n_samples=64), targets, strict=True):
        alone = explain(target=target, n_samples=64)
        assert together.samples.cells and together.model_calls == alone.model_calls == 64 + 8
        assert together.weights.equal(alone.weights)


def test_many_samples_keep_few_cells_and_converge():
    ex, truth = explain(local("max"), n_samples=8192), converged("max")
    assert len(ex.samples.cells.values) == 512
    assert (ex.weights - truth).norm() < 0.4 * errors("max")[0] * truth.norm()


@pytest.mark.parametrize(
    ("shape", "grid"), [((3, 100, 36), (9, 3)), ((3, 24, 24, 24), (3, 3, 3))], ids=str
)
def test_large_maps_and_volumes_are_pooled(shape, grid):
    net = seeded(lambda: Local(convolution=nn.Conv2d if len(shape) == 3 else nn.Conv3d))
    ex = bl.BayLime(net).explain(noise(*shape), segments="grid:27", n_samples=32)
    assert ex.samples.cells.grid == grid and ex.weights.isfinite().all()


def test_a_compiled_copy_gives_its_cells_though_it_first_ran_without(monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda net, **kw: compile(net, backend="eager", **kw))
    lime = bl.BayLime(seeded(Local), prior=None, fill="black", compile=True, cells=False)
    lime.explain(IMAGE, segments=SEGMENTS, n_samples=64)
    ex = replace(lime, cells=True).explain(IMAGE, segments=SEGMENTS, n_samples=64)
    assert ex.settings.compiled and ex.samples.cells
    torch.testing.assert_close(ex.weights, explain(n_samples=64).weights, atol=1e-4, rtol=0)


def test_the_fit_on_a_device_matches_a_refit_on_the_cpu(device):
    ex = explain(n_samples=64, device=device)
    assert ex.samples.cells and ex.weights.device.type == "cpu"
    torch.testing.assert_close(ex.weights, ex.refit().weights, atol=1e-4, rtol=0)


def test_a_model_that_fails_on_the_blank_image_is_still_explained():
    def standardised(x):
        return local()(x / x.std((1, 2, 3), keepdim=True) / 3).detach().softmax(1)

    ex = explain(standardised, n_samples=64)
    assert len(ex.samples.ends) == 1 and ex.settings.returns == "probabilities"


def test_a_recorded_resnet_is_estimated_as_well_as_before():
    """ResNet-18's answers to 120 masks of one image, with weights from 4,096 other masks."""
    path = Path(__file__).parent / "data" / "resnet18_cells.npz"
    saved = {name: torch.from_numpy(array) for name, array in np.load(path).items()}
    rivals = Rivals(torch.arange(7), saved["shares"])
    read = Cells((7, 7), torch.empty(8, 0), 1.0, saved["values"])
    samples = Samples(saved["masks"], saved["scores"], True, tuple(saved["ends"].tolist()), rivals)
    geometry = Geometry(saved["centres"], saved["areas"], saved["overlaps"].double())
    for given, most in ((replace(samples, cells=read), 0.29), (samples, 0.37)):
        fit = fit_proxy(given, 0.25, None, geometry)
        misses = fit.mean - saved["weights"]
        assert misses.norm() < most * saved["weights"].norm()
        assert 0.6 < (misses / fit.std.hypot(saved["errors"])).square().mean().sqrt() < 1.4


def test_intervals_hold_where_the_samples_are_a_fair_share_of_all_masks():
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU()
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 1)).eval()
    for seed, parameter in enumerate(net.parameters()):
        parameter.data = noise(*parameter.shape, seed=seed) - 0.5
    image, labels = (
        4 * noise(3, 20, 30) - 2,
        torch.arange(20)[:, None] // 10 * 5 + torch.arange(30) // 6,
    )
    truth = exact_weights(lambda z: net(image * z.float()[:, None, labels])[:, 0].detach(), 10)
    explainer = bl.BayLime(bl.Classifier(net, task="regression"), fill=0 * image)
    runs = [explainer.explain(image, segments=labels, seed=s, preprocessed=True) for s in range(12)]
    errors = torch.stack([(run.weights - truth) / run.std for run in runs])
    assert runs[0].samples.cells and 0.5 < errors.square().mean().sqrt() < 1.2


def test_a_transformer_without_a_class_token_is_one_cell_too():
    tiny = {"embed_dim": 16, "depths": (1, 1), "num_heads": (1, 2), "window_size": 3}
    net = seeded(lambda: timm.create_model("swin_tiny_patch4_window7_224", img_size=24, **tiny))
    result = bl.BayLime(net).explain(IMAGE, segments=SEGMENTS, n_samples=16)
    assert result.samples.cells is None and list(result.trust) == ["gradcam"]
