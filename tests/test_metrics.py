"""The metrics against hand-computed cases, and against Quantus, Captum and SciPy."""

import inspect
import math

import numpy as np
import pytest
import torch
import toys
from scipy import stats

import baylime_torch as bl
from baylime_torch import metrics

QUARTERS = toys.cells(8, 2)
EFFECTS = torch.tensor([0.1, 0.4, -0.1, 0.2], dtype=torch.float64)
ONES = torch.ones(3, 8, 8)
WITH_MODEL = [
    metrics.deletion,
    metrics.insertion,
    metrics.faithfulness_correlation,
    metrics.infidelity,
    metrics.comprehensiveness,
    metrics.sufficiency,
    metrics.monotonicity,
    metrics.auc_tp,
]


def additive(metric, attribution=EFFECTS, **options):
    """A metric on a model whose probability is 0.25 plus the effects of the quarters shown."""
    model = toys.mask_model(lambda z: (0.25 + z @ EFFECTS).logit(), QUARTERS)
    return metric(model, ONES, attribution, segments=QUARTERS, target=1, **options)


def network():
    layers = lambda: torch.nn.Sequential(  # noqa: E731
        torch.nn.Conv2d(3, 4, 3), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(144, 3)
    )
    return toys.seeded(layers)


def test_curves_by_hand():
    down, up = additive(metrics.deletion, fill="gray"), additive(metrics.insertion, fill="gray")
    assert down.values.tolist() == pytest.approx([0.85, 0.45, 0.25, 0.15, 0.25])
    assert up.values.tolist() == pytest.approx([0.25, 0.65, 0.85, 0.95, 0.85])
    assert (down.area, float(up)) == pytest.approx((0.35, 0.75))


def test_area_by_pixels_widens_the_steps_of_large_segments():
    labels = (torch.arange(8) >= 2).long().expand(8, 8)
    model = toys.mask_model(lambda z: (0.1 + 0.6 * z[:, 0] + 0.2 * z[:, 1]).logit(), labels)
    curve = metrics.deletion(model, ONES, [2, 1], segments=labels, target=1)
    assert (curve.area, curve.area_by_pixels) == pytest.approx((0.4, 0.25 * 0.6 + 0.75 * 0.2))


@pytest.mark.parametrize(
    ("metric", "attribution", "options", "expected"),
    [
        (metrics.comprehensiveness, EFFECTS, {}, 0.4),
        (metrics.comprehensiveness, EFFECTS, {"share": 0.5}, 0.6),
        (metrics.sufficiency, EFFECTS, {}, 0.2),
        (metrics.monotonicity, EFFECTS, {}, 1),
        (metrics.monotonicity, [3, 4, 1, 2], {}, 2 / 3),
        (metrics.faithfulness_correlation, EFFECTS, {}, 1),
        (metrics.faithfulness_correlation, -3 * EFFECTS, {}, -1),
        (metrics.infidelity, 7 * EFFECTS, {}, 0),
        (metrics.infidelity, EFFECTS, {"rescale": False}, 0),
        (metrics.auc_tp, EFFECTS, {}, 0.125),
        (metrics.auc_tp, -EFFECTS, {}, 0.875),
    ],
)
def test_fidelity_by_hand(metric, attribution, options, expected):
    assert additive(metric, attribution, **options) == pytest.approx(expected, abs=1e-9)


def test_a_map_with_its_signs_reversed_gets_no_credit_from_rescaling():
    mean_square_drop = float(EFFECTS.sum() ** 2 + EFFECTS.square().sum()) / 4
    got = additive(metrics.infidelity, -EFFECTS, n_samples=5000)
    assert got == pytest.approx(mean_square_drop, rel=0.05)


def test_auc_tp_follows_the_top_class_even_below_one_half():
    def model(x):
        return torch.nn.functional.pad(x.mean((1, 2, 3))[:, None] - 0.3, (0, 9)) + 3

    assert metrics.auc_tp(model, ONES, EFFECTS, segments=QUARTERS) == pytest.approx(0.625)


def test_other_tasks():
    def outputs(x):
        return torch.stack([x.mean((1, 2, 3)) * 10 - 4, -3 - x.mean((1, 2, 3))], 1)

    def run(metric, task, target):
        model = bl.Classifier(outputs, task=task)
        return float(metric(model, ONES, EFFECTS, segments=QUARTERS, target=target, fill="black"))

    assert run(metrics.deletion, "regression", 0) == pytest.approx(1)
    assert run(metrics.auc_tp, "multilabel", 0) == pytest.approx(0.625)
    assert math.isnan(run(metrics.auc_tp, "multilabel", 1))
    assert math.isnan(run(metrics.auc_tp, "regression", 0))


def test_every_form_of_an_attribution_scores_alike(device):
    labels = toys.cells().clamp_min(2) * 3  # uneven sizes, and gaps in the labels
    explainer = bl.BayLime(toys.red_classifier(), device=device)
    ex = explainer.explain(toys.picture(), segments=labels, n_samples=64)
    expected = metrics.measure(explainer, toys.picture(), ex)
    spread = ex.as_prior() + (toys.noise(32, 1).double() * torch.tensor([1e-9, -1e-9] * 16))
    forms = ex.weights.numpy(), ex.heatmap(), ex.heatmap().expand(1, 3, -1, -1), ex.weights[None]
    for form in forms:
        assert metrics.measure(explainer, toys.picture(), form, segments=ex) == expected
    summed = metrics.complexity(spread, segments=labels)
    assert summed == pytest.approx(expected["complexity"], abs=1e-4)
    for metric in WITH_MODEL:
        got = float(metric(explainer, toys.picture(), ex))
        assert got == pytest.approx(expected[metric.__name__])


def test_a_coarse_map_needs_no_segments():
    right, wrong = (torch.arange(16).view(4, 4) == cell for cell in (5, 15))
    areas = [
        metrics.deletion(toys.red_classifier(), toys.picture(), m).area for m in (right, wrong)
    ]
    assert areas[0] < areas[1]


def test_the_target_and_output_come_from_the_explanation():
    image = toys.tensor(toys.picture())
    ex = toys.quick(toys.RedDetector(), explain={"target": 0}, output="log_odds")
    logits = toys.RedDetector()(image[None])[0].detach()
    start = metrics.deletion(toys.RedDetector(), image, ex).values[0]
    assert float(start) == pytest.approx(float(logits[0] - logits[1]), abs=1e-4)


def test_an_all_zero_map_scores_nan():
    zero = torch.zeros(4)
    values = [float(additive(metric, zero)) for metric in WITH_MODEL]
    values += additive(metrics.measure, torch.zeros(8, 8)).values()
    values += [metrics.complexity(zero), metrics.sparseness(zero)]
    values += [metrics.kendall_w([EFFECTS, zero]), metrics.inconsistency([zero, zero])]
    values += [*metrics.agreement(EFFECTS, zero), *metrics.kernel_robustness(lambda width: zero)]
    values += [*metrics.localisation(zero, QUARTERS == 0, segments=QUARTERS)]
    assert np.isnan([*values, metrics.sensitivity(lambda x: 0 * x, ONES)]).all()


def test_metrics_share_calls_and_leave_the_model_as_found():
    net, seen = toys.RedDetector().train(), []
    net.register_forward_hook(lambda _, args, out: seen.append(len(out)))
    state, image = torch.get_rng_state(), toys.tensor(toys.picture())
    names = ["insertion_minus_deletion", "deletion", "insertion"]
    metrics.measure(net, image, toys.noise(16), segments=toys.cells(), metrics=names)
    assert sum(seen) <= 2 * 16 + 21  # the rest are checks, most made once
    assert net.training and torch.equal(state, torch.get_rng_state())
    assert "fill" in inspect.signature(metrics.deletion).parameters


def test_deletion_matches_quantus_region_perturbation():
    quantus = pytest.importorskip("quantus")
    net, x, heat = network(), toys.noise(3, 8, 8), toys.noise(1, 8, 8, seed=1)
    theirs = quantus.RegionPerturbation(
        patch_size=2,
        regions_evaluation=16,
        perturb_baseline=0.0,
        normalise=False,
        disable_warnings=True,
    )(net, x[None].numpy(), np.array([2]), heat[None].numpy(), softmax=True, device="cpu")
    ours = metrics.deletion(net, x, heat, segments=toys.cells(8), target=2, fill="gray").values
    np.testing.assert_allclose(ours[0] - ours[1:], theirs[0], atol=1e-6)


def test_faithfulness_correlation_matches_quantus():
    quantus = pytest.importorskip("quantus")
    net = toys.seeded(lambda: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 3)))
    x = toys.noise(1, 4, 4)
    heat = (net[1].weight[0].view(1, 4, 4) * x).detach() + 0.1 * toys.noise(1, 4, 4, seed=1)
    np.random.seed(0)
    theirs = quantus.FaithfulnessCorrelation(
        nr_runs=3000, subset_size=3, perturb_baseline=0.0, normalise=False, disable_warnings=True
    )(net, x[None].numpy(), np.array([0]), heat[None].numpy(), softmax=True, device="cpu")
    ours = metrics.faithfulness_correlation(
        net, x, heat, segments=toys.cells(4), target=0, n_samples=3000
    )
    assert 0.2 < ours < 0.95 and ours == pytest.approx(theirs[0], abs=0.04)


@pytest.mark.parametrize("rescale", [True, False])
def test_infidelity_matches_captum(rescale):
    from captum.metrics import infidelity

    net, x, labels = network(), toys.noise(3, 8, 8), toys.cells(8)
    weights = toys.quick(net, x, explain={"segments": labels, "target": 1}).weights * 2
    rng = torch.Generator().manual_seed(0)

    def perturb(inputs):
        hidden = (torch.rand(len(inputs), 16, generator=rng) < 0.5)[:, None, labels]
        return hidden.expand_as(inputs).float(), inputs * ~hidden

    heat = (weights[labels] / 12).float().expand(1, 3, 8, 8)
    options = {"target": 1, "n_perturb_samples": 20_000, "normalize": rescale}
    theirs = infidelity(lambda batch: net(batch).softmax(1), perturb, x[None], heat, **options)
    ours = metrics.infidelity(
        net, x, weights, segments=labels, target=1, n_samples=20_000, rescale=rescale
    )
    assert ours == pytest.approx(float(theirs), rel=0.06)


def test_complexity_and_sparseness():
    assert metrics.complexity([1, -1, 0, 0]) == pytest.approx(math.log(2))
    assert (metrics.sparseness([0, -3, 0, 0]), metrics.sparseness([2, 2])) == (0.75, 0)
    quantus = pytest.importorskip("quantus")
    heat = toys.noise(1, 1, 8, 8) - 0.3
    pairs = (metrics.complexity, quantus.Complexity), (metrics.sparseness, quantus.Sparseness)
    for ours, theirs in pairs:
        expected = theirs(disable_warnings=True)(None, heat.numpy(), np.array([0]), heat.numpy())
        assert ours(heat) == pytest.approx(expected[0], rel=1e-4)


def test_sensitivity_of_a_function_matches_captum():
    from captum.metrics import sensitivity_max

    x = toys.noise(1, 1, 64, 64)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        theirs = sensitivity_max(lambda inputs: (inputs[0] ** 2,), (x,), n_perturb_samples=5)
    assert metrics.sensitivity(torch.square, x) == pytest.approx(float(theirs), rel=0.05)


def test_sensitivity_of_an_explainer_is_to_the_image_and_not_to_the_masks(device):
    explainer = bl.BayLime(network(), device=device, estimator="linear")
    options = {"segments": QUARTERS, "n_samples": 32, "n_trials": 2}
    small, large = (
        metrics.sensitivity(explainer, toys.noise(3, 8, 8), radius=r, **options)
        for r in (1e-3, 1e-2)
    )
    assert large / small == pytest.approx(10, rel=0.2)


def test_kendall_w_matches_friedman_with_ties():
    runs = (toys.noise(5, 12) * 6).round() - 3 + torch.arange(12) // 4
    statistic = stats.friedmanchisquare(*runs.T.numpy()).statistic
    assert metrics.kendall_w(runs) == pytest.approx(statistic / (5 * 11))
    assert metrics.kendall_w([EFFECTS, 2 * EFFECTS]) == 1
    assert metrics.kendall_w([EFFECTS, -EFFECTS]) == 0


def test_inconsistency_by_hand():
    # Ranks are (1, 2, 3) and (2, 1, 3); u is (4.5, 4.5, 2) / 11.
    assert metrics.inconsistency([[6, -3, 2], [6, 12, 4]]) == pytest.approx(9 / 11 * 0.25 / 1.5)


def test_kernel_robustness():
    shrinking = metrics.kernel_robustness(lambda width: [3 * width, 4 * width])
    assert shrinking == pytest.approx((5, 0))
    turning = metrics.kernel_robustness(lambda w: [[2, 0], [0, 2]][w > 0.3], [0.1, 0.2, 0.6])
    assert turning == pytest.approx((8**0.5 / 0.5, 2**0.5 / 0.5))
    ex = toys.quick(toys.RedDetector(), estimator="linear")
    wide = toys.quick(toys.RedDetector(), estimator="linear", kernel_width=0.75)
    expected = float((ex.weights - wide.weights).norm()) / 0.5
    assert metrics.kernel_robustness(ex, [0.25, 0.75]).raw == pytest.approx(expected)


def test_agreement():
    a, b = [4, 3, 2, 1, 0], [4, 1, 2, 3, -1]
    got = metrics.agreement(a, b, k=2)
    assert got == pytest.approx((stats.spearmanr(a, b).statistic, 0.5, 26 / math.sqrt(30 * 31)))
    assert metrics.agreement([1, 0, 0], [1, 0, 0], k=2) == pytest.approx((1, 1, 1))
    fine = toys.quick(toys.RedDetector())
    coarse = toys.quick(toys.RedDetector(), explain={"segments": toys.cells(per_side=2)})
    assert metrics.agreement(coarse, fine, k=1)[1:] == pytest.approx((1, 1), abs=0.01)


def test_localisation_by_hand():
    region = torch.zeros(8, 8, dtype=torch.bool)
    region[:4, 2:7] = True  # 20 pixels, so two quarters are taken
    got = metrics.localisation([3, 4, -9, 0], region, segments=QUARTERS)
    assert got == pytest.approx((20 / 32, (8 + 4 + 4) / 32))
    assert metrics.localisation(region * (1 + toys.noise(8, 8)), region) == (1, 0)
    assert metrics.localisation(toys.quick(toys.RedDetector()), toys.cells() == 5) == (1, 0)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: additive(metrics.deletion, [1, 2, 3]), "3 weights but 4 segments"),
        (lambda: additive(metrics.deletion, [1, 2, 3, math.nan]), "NaN"),
        (lambda: additive(metrics.sufficiency, share=30), "fraction"),
        (lambda: additive(metrics.measure, metrics=["speed"]), "Unknown metric"),
        (lambda: metrics.deletion(toys.RedDetector(), ONES, EFFECTS), "segments="),
        (lambda: metrics.kendall_w([EFFECTS]), "at least two"),
        (lambda: metrics.agreement([1, 2], [1, 2, 3]), "one size"),
        (lambda: metrics.kernel_robustness(EFFECTS), "Explanation"),
        (lambda: metrics.sensitivity(EFFECTS, ONES), "not a map"),
        (lambda: metrics.localisation(EFFECTS, QUARTERS < 0, segments=QUARTERS), "empty"),
        (lambda: metrics.localisation(EFFECTS, torch.ones(4, 4), segments=QUARTERS), "shape"),
    ],
)
def test_bad_input_is_refused(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_an_explanation_of_another_image_is_refused():
    ex = toys.quick(toys.RedDetector())
    with pytest.raises(ValueError, match="another image"):
        metrics.deletion(toys.RedDetector(), toys.tensor(toys.picture(9)), ex)
