"""`attribute`, alone and inside Captum and Quantus."""

import numpy as np
import pytest
import torch
import toys
from matplotlib.figure import Figure

import baylime_torch as bl

QUICK = {"segments": toys.cells(), "n_samples": 64}
RED = [5, 10]


@pytest.fixture(scope="module")
def batch():
    return torch.stack([toys.tensor(toys.picture(cell)) for cell in RED])


@pytest.fixture(scope="module")
def explainer():
    return bl.BayLime(toys.red_classifier(), fill="black")


def test_each_image_gets_the_exact_weights_of_its_own_target():
    def odds(z):
        return 2 * z[:, 0] - z[:, 3] + z[:, 1] * z[:, 2]

    labels = toys.cells(per_side=2)
    explainer = bl.BayLime(toys.mask_model(odds, labels), fill="black", output="log_odds")
    maps = explainer.attribute(torch.ones(2, 3, 32, 32), torch.tensor([1, 0]), segments=labels)
    exact = toys.exact_weights(odds, 4)[labels].float().expand(3, 32, 32)
    torch.testing.assert_close(maps, torch.stack([exact, -exact]), atol=0.02, rtol=0)


@pytest.mark.parametrize("target", [None, 1, "red", ["red", 1], np.ones(2, int), torch.tensor([1])])
def test_targets_and_batches_are_taken_in_captums_forms(explainer, batch, target):
    alone = explainer.explain(batch[1], target=1, **QUICK).heatmap().float()
    for inputs in (batch, batch.double().numpy(), batch.clone().requires_grad_()):
        maps = explainer.attribute(inputs, target, **QUICK)
        assert maps.shape == batch.shape and not maps.requires_grad
        torch.testing.assert_close(maps[1, 2], alone)


@pytest.mark.parametrize(
    ("change", "target", "cause"),
    [
        (lambda x: x[0], 1, r"x\[None\]"),
        (lambda x: (x, x), 1, "a tuple"),
        (lambda x: x.permute(0, 2, 3, 1), 1, "channels second"),
        (lambda x: x, [1, 1, 0], "2 images but 3 targets"),
        (lambda x: x, (0, 1), "means several"),
        (lambda x: x, bl.Top(2), "means several"),
    ],
)
def test_what_is_no_batch_with_a_target_each_is_refused(explainer, batch, change, target, cause):
    with pytest.raises(ValueError, match=cause):
        explainer.attribute(change(batch), target, **QUICK)


def test_the_result_is_on_the_cuda_device_of_the_batch(batch):
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    maps = bl.BayLime(toys.RedDetector().cuda(), fill="black").attribute(batch.cuda(), 1, **QUICK)
    assert maps.is_cuda and toys.cells().flatten()[maps[0, 0].cpu().argmax()] == RED[0]


def test_captums_visualiser_and_sensitivity_take_it(explainer, batch):
    from captum.attr import visualization
    from captum.metrics import sensitivity_max

    maps, figure = explainer.attribute(batch, 1, **QUICK), Figure()
    _, axes = visualization.visualize_image_attr(
        maps[0].permute(1, 2, 0).numpy(),
        batch[0].permute(1, 2, 0).numpy(),
        method="blended_heat_map",
        sign="all",
        plt_fig_axis=(figure, figure.subplots()),
        use_pyplot=False,
    )
    assert ((axes.images[-1].get_array() > 0.5) == (toys.cells() == RED[0]).numpy()).all()
    options = {"target": 1, "perturb_radius": 1e-3, "n_perturb_samples": 2}
    assert sensitivity_max(explainer.attribute, batch, **options, **QUICK).max() < 0.02


@pytest.mark.filterwarnings("ignore")
def test_quantus_calls_it_as_an_explain_func(batch):
    quantus = pytest.importorskip("quantus")

    def explain_func(model, inputs, targets, **_):
        maps = bl.BayLime(model, fill="black").attribute(inputs, targets, **QUICK)
        return maps[:, :1].numpy()

    def scores(metric, cells=RED):
        regions = np.stack([(toys.cells() == cell)[None] for cell in cells]).astype(float)
        return metric(
            model=toys.RedDetector(),
            x_batch=batch.numpy(),
            y_batch=np.array([1, 1]),
            s_batch=regions,
            explain_func=explain_func,
            device="cpu",
        )

    pointing = quantus.PointingGame(disable_warnings=True)
    assert scores(pointing) == [1, 1] and scores(pointing, RED[::-1]) == [0, 0]
    sensitivity = quantus.MaxSensitivity(nr_samples=2, lower_bound=1e-3, disable_warnings=True)
    assert 0 < max(scores(sensitivity)) < 0.02
