"""The network's features under each segment, which audits save."""

import pytest
import timm
import torch
import toys
from torch import nn

import baylime_torch as bl


def recorded(model, x, segments, **options):
    explainer = bl.BayLime(model, **{"prior": None, "device": "cpu"} | options)
    image = explainer.prepare(x, segments=segments)
    return explainer.record(image, n_samples=16)[0], explainer.explain(image, n_samples=16)


def stages(width):
    """Maps of 16 × 16, 8 × 8 and 4 × 4 cells."""
    steps = nn.Conv2d(3, 4, 2, 2), nn.Conv2d(4, width, 2, 2), nn.ReLU(), nn.Conv2d(width, 4, 2, 2)
    return nn.Sequential(*steps, nn.Flatten(), nn.Linear(64, 3))


@pytest.mark.parametrize("options", [{}, {"prior": "auto"}, {"batch_size": 1}])
def test_features_are_the_means_of_the_last_fine_map_and_cost_no_call(options, tmp_path):
    net, x = toys.seeded(lambda: stages(6)), toys.noise()
    segments = (toys.noise(32, 32, seed=1) * 5).long() - 1
    record, plain = recorded(net, x, segments, **options)
    enlarged = net[:3](x).detach().repeat_interleave(4, 1).repeat_interleave(4, 2)
    exact = torch.stack([enlarged[:, segments == at].mean(1) for at in range(4)])
    torch.testing.assert_close(record.features.float(), exact / exact.max(), atol=1e-3, rtol=0)
    assert record.model_calls == plain.model_calls
    assert record.samples.scores.equal(plain.samples.scores)
    assert not any(module._forward_hooks for module in net.modules())
    type(plain).fit(record).save(tmp_path / "a.baylime")
    saved = bl.load(tmp_path / "a.baylime").refit(kernel_width=1)
    top = int(net(x[None]).argmax())
    assert saved.features.equal(record.features)
    assert saved.predicted_class == (top, f"class {top}") and saved.true_class is None


def test_the_last_layers_are_passed_over_however_fine_their_maps():
    def build():
        convolutions = [nn.Conv2d(n, n + 1, 1) for n in range(3, 7)]
        return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(7 * 32 * 32, 3))

    assert recorded(toys.seeded(build), toys.noise(), toys.cells())[0].features.shape == (16, 6)


def test_wide_features_are_shortened_and_keep_their_angles():
    net, x = toys.seeded(lambda: stages(2048)), toys.noise() * 20 - 10
    short = recorded(net, x, toys.cells())[0].features.float()
    exact = nn.functional.avg_pool2d(net[:3](x).detach(), 2).flatten(1).T
    cosines = [nn.functional.cosine_similarity(f[:, None], f, -1) for f in (short, exact)]
    assert short.shape == (16, 256) and (cosines[0] - cosines[1]).abs().max() < 0.2


def test_a_transformers_tokens_are_features_and_a_query_has_none():
    sizes = {"img_size": 32, "patch_size": 4, "embed_dim": 24, "depth": 1, "num_heads": 2}
    net = toys.seeded(lambda: timm.models.VisionTransformer(**sizes, num_classes=3))
    features = recorded(net, toys.tensor(toys.picture(5)), toys.cells())[0].features.float()
    assert (features - features.median(0).values).norm(dim=1).argmax() == 5
    query = toys.mask_model(lambda z: z[:, 0], toys.cells())
    assert recorded(query, toys.noise(), toys.cells())[0].features is None


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_features_on_cuda_are_those_on_the_cpu():
    net, x = toys.seeded(lambda: stages(6)), toys.noise()
    found = [recorded(net, x, toys.cells(), device=d)[0].features for d in ("cpu", "cuda")]
    torch.testing.assert_close(*found, atol=1e-2, rtol=0)
