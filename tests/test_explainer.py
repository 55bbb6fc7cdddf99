"""Whole explanations of planted models."""

import dataclasses

import pytest
import torch
from toys import (
    RedDetector,
    cells,
    exact_weights,
    mask_model,
    noise,
    picture,
    quick,
    red_classifier,
    small_classifier,
    tensor,
)

import baylime_torch as bl

LABELS = cells(12, 3)
ONES = torch.ones(3, 12, 12)
SLOPES = torch.tensor([2.0, -1.5, 1, 0.6, -0.3, 0.1, 0, 0, 0]).double()


def log_odds(z):
    return z @ SLOPES + z[:, 0] * z[:, 2] - 1


def planted(function=log_odds, explain=(), **options):
    arguments = {"segments": LABELS, "target": 1, "n_samples": 256} | dict(explain)
    return quick(mask_model(function, LABELS), ONES, explain=arguments, **options)


@pytest.mark.parametrize("estimator", ["proxy", "linear"])
@pytest.mark.parametrize("output", ["probability", "log_odds"])
def test_weights_converge_to_the_definition(estimator, output):
    result = planted(estimator=estimator, output=output, explain={"n_samples": 8192})
    link = torch.sigmoid if output == "probability" else torch.positive
    exact = exact_weights(lambda z: link(log_odds(z)), 9)
    assert (result.weights - exact).norm() < 0.03 * exact.norm()
    assert result.prediction == pytest.approx(float(log_odds(torch.ones(1, 9).double()).sigmoid()))


def test_a_seed_gives_one_answer_and_the_same_masks_on_every_device(device):
    model, image = small_classifier(), picture(size=96)

    def explain(seed, **options):
        return bl.BayLime(model, **{"device": device} | options).explain(
            image, n_samples=128, seed=seed
        )

    first, again, other = explain(1), explain(1), explain(2)
    assert first.weights.equal(again.weights) and first.covariance.equal(again.covariance)
    assert not first.samples.masks.equal(other.samples.masks)
    elsewhere = explain(1, device="cpu", batch_size=7)
    assert first.samples.masks.equal(elsewhere.samples.masks)
    assert (first.weights - elsewhere.weights).norm() < 0.01 * first.weights.norm()


@pytest.mark.parametrize(
    "colour", [(255, 255, 0), (40, 60, 200), *[(v, v, v) for v in (0, 114, 128, 150, 255)]]
)
def test_default_fill_finds_a_flat_tag(colour):
    from skimage.data import chelsea

    photo = chelsea()[:128, 150:278].copy()
    photo[:24, :24] = colour
    wanted = torch.tensor(colour).view(3, 1, 1) / 255

    def model(x):
        match = (x[..., 2:12, 2:12] - wanted).abs().mean((1, 2, 3))
        return torch.stack([torch.zeros_like(match), 5 - 150 * (match - 0.03).relu()], 1)

    result = bl.BayLime(bl.Classifier(model)).explain(photo, n_samples=128)
    assert result.target == 1 and result.top(1)[0].segment == result.segments[6, 6]


def test_several_targets_share_one_set_of_calls():
    calls = []

    def model(x):
        calls.append(len(x))
        return RedDetector()(x)

    plain, red = quick(model, explain={"target": [0, 1]})
    assert sum(calls) == red.model_calls == 2 + 4 + 64
    torch.testing.assert_close(plain.weights, -red.weights, atol=0.01, rtol=0)
    assert red.weights.equal(quick(model, explain={"target": 1}).weights)
    assert [r.target for r in quick(model, explain={"target": bl.Top(5)})] == [1, 0]


def test_accessors_agree_with_each_other():
    result = planted(explain={"segments": LABELS * 10 + 3})
    low, high = result.interval(0.95)
    torch.testing.assert_close(high - low, 2 * 1.959964 * result.std)
    assert {w.segment for w in result.top(3)} == {3, 13, 23}
    assert result.top(1, sign="negative")[0].segment == 13
    assert result.heatmap().equal(result.weights[LABELS])
    assert result.segments.equal(LABELS * 10 + 3)
    assert result.probability_positive[0] > 0.999 and result.probability_negative[1] > 0.999
    assert 0.7 < result.r2 < 1
    result.weights.zero_()
    assert result.weights.any()
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.target = 0


def test_sparse_surrogate_is_refitted_on_the_top_segments():
    result = planted(lambda z: z @ SLOPES, output="log_odds", explain={"n_samples": 1024})
    sparse = result.sparse(2)
    assert sparse.segment_labels.tolist() == [0, 1]
    torch.testing.assert_close(sparse.weights, SLOPES[:2], atol=0.1, rtol=0)
    assert sparse.r2 == pytest.approx(6.25 / float(SLOPES @ SLOPES), abs=0.06)


@pytest.mark.parametrize(
    "change",
    [{"kernel_width": 0.6}, {"prior": noise(12, 12)}, {"prior": None}, {"output": "log_odds"}],
)
def test_refit_equals_explaining_with_that_setting(change):
    assert planted().refit(**change).weights.equal(planted(**change).weights)


def test_a_given_precision_selects_the_linear_estimator():
    prior = bl.Prior(torch.arange(9.0), precision=1e12, noise_precision=1.0)
    for result in (planted(prior=prior), planted().refit(prior)):
        assert result.settings.estimator == "linear"
        torch.testing.assert_close(result.weights, torch.arange(9.0).double())
    with pytest.raises(ValueError, match="needs estimator='linear'"):
        planted(prior=prior, estimator="proxy")


@pytest.mark.parametrize("estimator", ["proxy", "linear"])
def test_extending_equals_sampling_more_and_repeats_eight_calls(estimator, tmp_path):
    calls, net = [], RedDetector()
    net.register_forward_hook(lambda _, inputs, __: calls.append(len(inputs[0])))
    image = tensor(picture())
    explainer = bl.BayLime(net, estimator=estimator)
    explainer.explain(image, n_samples=41).save(tmp_path / "short.baylime")
    short = bl.load(tmp_path / "short.baylime")
    calls.clear()
    longer = bl.BayLime(net, fill="black").extend(short, image, 59)
    assert sum(calls) == 8 + 59 == longer.model_calls - short.model_calls
    torch.testing.assert_close(longer.weights, explainer.explain(image, n_samples=100).weights)

    with pytest.raises(ValueError, match="image"):
        explainer.extend(short, tensor(picture(seed=1)), 8)
    net.fc.bias.data += 1
    with pytest.raises(ValueError, match="weights"):
        explainer.extend(short, image, 8)


def test_until_says_what_ended_it():
    labels = cells(32, 8)
    slopes = torch.cat([torch.tensor([2.0, -1.5, 1.5]), torch.linspace(-0.3, 0.3, 61)]).double()

    def explain(until, cap=4096):
        model = mask_model(
            lambda z: z @ slopes + torch.sin(z @ torch.arange(64.0).double()), labels
        )
        arguments = {"segments": labels, "target": 1, "until": until, "max_samples": cap}
        return quick(model, torch.ones(3, 32, 32), explain=arguments)

    settled = explain(bl.TopSettled(3))
    assert settled.settings.stopped == "top_settled"
    assert {w.segment for w in settled.top(3)} == {0, 1, 2}

    narrow = explain(bl.Tolerance(0.04))
    low, high = narrow.interval()
    assert narrow.settings.stopped == "tolerance" and (high - low).max() <= 0.04
    assert narrow.samples_needed(0.04) == 0
    estimate = 256 + narrow.refit(n_samples=256).samples_needed(0.04)
    assert 0.4 < estimate / narrow.settings.n_samples < 2.5

    capped = explain(bl.Tolerance(1e-6), cap=300)
    assert (capped.settings.stopped, capped.settings.n_samples) == ("cap", 300)
    assert "cap" in repr(capped)


def test_settings_are_recorded(device):
    options = {"fill": "blur", "kernel_width": 0.5, "batch_size": 5, "device": device}
    settings = quick(red_classifier(), explain={"seed": 7}, **options).settings
    assert (settings.seed, settings.n_samples, settings.kernel_width) == (7, 64, 0.5)
    assert (settings.fill, settings.precision, settings.batch_size) == ("blur", "float32", 5)
    assert settings.device.startswith(device)
    assert torch.__version__.startswith(settings.versions["torch"])


@pytest.mark.parametrize(
    ("options", "explain", "message"),
    [
        ({"fill": "grey"}, {}, "Unknown fill"),
        ({"fill": torch.zeros(3, 8, 8)}, {}, "fill has shape"),
        ({"prior": "grad_cam"}, {}, "Unknown prior"),
        ({"prior": bl.Prior([0.0])}, {}, "1 means but there are 16"),
        ({"kernel_width": 0}, {}, "kernel_width"),
        ({"device": "cuda:99"}, {}, "CUDA devices"),
        ({}, {"segments": cells(16)}, r"shape \(16, 16\).*the model sees, \(32, 32\)"),
        ({}, {"segments": 10**6}, "number of segments"),
        ({}, {"n_samples": 10**9}, "number of samples"),
        ({}, {"n_samples": 1}, "number of samples"),
        ({}, {"seed": -1}, "seed"),
        ({}, {"target": 2}, "Unknown class 2"),
        ({}, {"target": "redd"}, r"Did you mean 'red' \(1\)"),
        ({}, {"until": 5}, "TopSettled"),
    ],
)
def test_bad_input_is_named(options, explain, message):
    with pytest.raises(ValueError, match=message):
        quick(red_classifier(), explain=explain, **options)


def test_progress_bar_can_be_turned_on_and_off(capsys, monkeypatch):
    from baylime_torch.base import progress

    monkeypatch.setattr(progress, "_DELAY", 0)
    planted(progress=False)
    assert capsys.readouterr().err == ""
    planted(progress=True)
    assert "masks" in capsys.readouterr().err


@pytest.mark.parametrize("n_samples", [64, 128, 256])
def test_intervals_hold_with_few_segments(n_samples):
    exact = exact_weights(lambda z: log_odds(z).sigmoid(), 9)
    results = [planted(explain={"n_samples": n_samples, "seed": seed}) for seed in range(20)]
    covered = [(r.weights - exact).abs() <= 1.96 * r.std for r in results]
    errors = torch.cat([(r.weights - exact) / r.std for r in results])
    assert torch.cat(covered).double().mean() > 0.9 and errors.square().mean().sqrt() > 0.3


def test_an_additive_model_is_recovered_from_few_samples():
    expected = torch.eye(16).double()[5] * torch.tensor(1.0).tanh()  # from logit −2 to 2
    torch.testing.assert_close(quick(RedDetector()).weights, expected, atol=0.005, rtol=0)


def test_an_interaction_of_distant_segments_is_not_explained_away():
    def unlike(z):
        return 6 * (z[:, 0] - z[:, 10]) ** 2 - 3 + z[:, 5]

    exact = exact_weights(lambda z: unlike(z).sigmoid(), 16)[[0, 5, 10]]
    covered = []
    for seed in range(10):
        arguments = {"target": 1, "n_samples": 512, "seed": seed}
        result = quick(mask_model(unlike, cells()), torch.ones(3, 32, 32), explain=arguments)
        covered.append((result.weights[[0, 5, 10]] - exact).abs() <= 1.96 * result.std[[0, 5, 10]])
    assert torch.cat(covered).double().mean() > 0.7
