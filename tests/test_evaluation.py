"""Comparing explainers, from Python and from the command line."""

import csv
import math
import sys

import numpy as np
import pytest
import torch
import toys
from click.testing import CliRunner
from torch import nn

import baylime_torch as bl
from baylime_torch.cli import main
from baylime_torch.evaluation import Evaluation, Row, evaluate, peers, run
from baylime_torch.evaluation.summary import mean_interval
from baylime_torch.metrics.removals import Removals

PICTURES = [toys.picture(cell, seed=cell) for cell in (5, 6, 10)]
GAP = "insertion_minus_deletion"
QUICK = {"segments": toys.cells(), "n_samples": 64}


def compare(*explainers, model=None, images=PICTURES, **options):
    return evaluate(
        model or toys.red_classifier(), images, explainers=explainers, **QUICK | options
    )


def weights(name, net, image, budget=64, **options):
    explainer = bl.BayLime(net, fill="gray", **options)
    with explainer.playing(explainer.prepare(image, segments=toys.cells()), [1]) as game:
        return run._timed(
            peers.PEERS[name], peers.Job(explainer, Removals(game, explainer.output), budget, 0)
        )[0]


def test_every_explainer_finds_the_planted_cell_within_the_budget(device):
    model = bl.BayLime(toys.red_classifier(), device=device)
    result = compare(*peers.PEERS, model=model)
    assert [row.error for row in result.rows if row.error] == []
    gaps = result.summary[GAP]
    assert gaps["random"].rank == len(gaps)
    for name in gaps.keys() - {"random"}:
        assert gaps[name].mean > gaps["random"].mean + 0.2
    calls = {name: result.cost(name)[1] for name in gaps}
    assert (calls["lime"], calls["kernel_shap"], calls["feature_ablation"]) == (64, 64, 17)
    assert (calls["gradcam"], calls["integrated_gradients"], calls["random"]) == (3, 63, 0)
    assert max(calls.values()) <= 64 + 12
    assert all(name in main.commands["evaluate"].help for name in [*gaps, *run.ALL_METRICS])


@pytest.mark.parametrize(
    "name",
    [
        "kernel_shap",
        "shapley_sampling",
        "feature_ablation",
        "integrated_gradients",
        "deeplift",
        "input_x_gradient",
    ],
)
def test_peers_are_exact_on_a_linear_model(name):
    net = toys.seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 1)))
    effects = (net[1].weight.view(3, 32, 32) * toys.noise()).detach().sum(0)
    exact = effects.view(4, 8, 4, 8).sum((1, 3)).flatten().double()
    got = weights(name, net, toys.noise(), output="log_odds")
    torch.testing.assert_close(got, exact, atol=1e-4, rtol=0)


def test_lime_converges_to_the_lime_weights():
    def score(z):
        return z[:, 0] * z[:, 1] + 0.5 * z[:, 2]

    model = toys.mask_model(score, toys.cells())
    got = weights("lime", model, torch.ones(3, 32, 32), 2000, output="log_odds")
    torch.testing.assert_close(got, toys.exact_weights(score, 16), atol=0.04, rtol=0)


def test_ridge_matches_scikit_learn():
    linear_model = pytest.importorskip("sklearn.linear_model")
    masks, (y, w) = toys.noise(30, 6) < 0.5, toys.noise(2, 30, seed=1)
    expected = linear_model.Ridge(1).fit(masks.double().numpy(), y.numpy(), w.numpy()).coef_
    np.testing.assert_allclose(peers.ridge(masks, y, w), expected, atol=1e-6)


def test_gradcam_is_captums_with_relu():
    from captum.attr import LayerGradCam

    net = toys.seeded(
        lambda: nn.Sequential(
            nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
        )
    )
    x = 4 * toys.noise() - 2
    cam = LayerGradCam(net, net[0]).attribute(x[None], target=1, relu_attributions=True).detach()
    assert (cam == 0).any() and cam.any()
    expected = cam.view(4, 8, 4, 8).sum((1, 3)).flatten().double()
    torch.testing.assert_close(weights("gradcam", net, x), expected, atol=1e-7, rtol=1e-4)


def test_failures_are_reported_and_the_rest_go_on():
    def black_box(x):
        return toys.RedDetector()(torch.as_tensor(x).detach()).detach().numpy()

    images = {"a": toys.tensor(PICTURES[0]), "bad": torch.full((3, 32, 32), math.nan)}
    result = compare("saliency", "lime", model=black_box, images=images)
    assert [(r.image, r.explainer, bool(r.error)) for r in result.rows] == [
        ("a", "saliency", True),
        ("a", "lime", False),
        ("bad", "", True),
    ]
    assert [s.rank for s in result.summary[GAP].values()] == [2, 1]
    assert "saliency failed on 1 of 1" in str(result) and "bad was left out" in str(result)
    with pytest.raises(ValueError, match="Unknown class"):
        compare("random", target="green")


def test_own_functions_and_all_zero_maps():
    def redness(model, x, target, segments, budget):
        assert (target, budget, segments.shape, model(x).shape) == (1, 64, (32, 32), (1, 2))
        return x[0, 0] - x[0, 1]

    def nothing(model, x, target):
        return np.zeros((32, 32))

    result = compare(nothing, redness, "random")
    assert result.cost("redness")[1] == 1 and result.summary[GAP]["redness"].rank == 1
    assert all(s["nothing"].rank == 3 and s["nothing"].images == 0 for s in result.summary.values())


def test_a_run_repeats_and_leaves_everything_as_found():
    model = toys.red_classifier()
    model.net.train()
    state, attributes = torch.get_rng_state(), [set(vars(m)) for m in model.net.modules()]
    options = {"model": model, "images": PICTURES[:1], "metrics": [GAP, "sensitivity"]}
    first = compare("deeplift", "kernel_shap", "random", **options)
    second = compare("random", "kernel_shap", "deeplift", **options)
    assert [row.scores for row in first.rows] == [row.scores for row in reversed(second.rows)]
    assert first.summary["sensitivity"]["random"].rank == 3
    assert model.net.training and model.net.act.inplace and torch.get_rng_state().equal(state)
    assert attributes == [set(vars(m)) for m in model.net.modules()]


def test_intervals_are_paired_and_giving_up_ranks_last():
    base = np.random.default_rng(0).normal(size=200)
    columns = {"a": base, "b": base - 0.01, "c": np.where(base < 0, base, np.nan)}
    rows = [
        Row(str(i), name, scores={"deletion": values[i]})
        for i in range(200)
        for name, values in columns.items()
    ]
    a, b, c = Evaluation(tuple(rows), ("deletion",)).summary["deletion"].values()
    assert (a.rank, b.rank, c.rank) == (2, 1, 3) and c.mean < b.mean
    assert (b.difference_low, b.difference_high) == pytest.approx((-0.01, -0.01))
    assert a.high - a.low == pytest.approx(2 * 1.96 * base.std() / 200**0.5, rel=0.1)


@pytest.mark.parametrize("count", [3, 8])
def test_intervals_cover_with_few_images(count):
    intervals = map(mean_interval, np.random.default_rng(0).normal(size=(300, count)))
    assert 0.9 < np.mean([low < 0 < high for _, low, high in intervals]) < 0.99


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    for name, picture in zip(("=1+1.png", "b.png"), PICTURES, strict=False):
        picture.save(name)
    (tmp_path / "mine.py").write_text(
        "def red(model, x, target):\n    return x[0, 0]\n"
        "def stop(model, x, target, seen=[]):\n"
        "    if seen:\n        raise KeyboardInterrupt\n"
        "    seen.append(1)\n    return x\n"
    )
    common = ["evaluate", ".", "--model", "toys:red_classifier", "--segments", "grid:16"]
    return lambda *extra: CliRunner().invoke(main, [*common, "--samples", "32", *extra])


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_command_writes_tables_and_plots_and_keeps_earlier_ones(command, tmp_path):
    done = command("--explainers", "baylime,mine:red", "--explainers", "random")
    assert done.exit_code == 0, done.output
    rows = table(tmp_path / "evaluation/per_image.csv")
    assert [row["image"] for row in rows] == ["'=1+1.png"] * 3 + ["b.png"] * 3
    mean = np.mean([float(row[GAP]) for row in rows if row["explainer"] == "mine:red"])
    assert float(table(tmp_path / "evaluation/summary.csv")[1]["mean"]) == pytest.approx(mean)
    assert len(list(tmp_path.glob("evaluation/plots/*.png"))) == 2

    (tmp_path / "broken.jpg").write_bytes(b"no image")
    again = command("--explainers", "random", "--metrics", "complexity")
    assert again.exit_code == 1 and "1 of 3 images were left out" in again.output
    assert len(table(tmp_path / "evaluation-2/per_image.csv")) == 3
    assert "already holds results" in command("--out", "evaluation").output
    assert table(tmp_path / "evaluation/per_image.csv") == rows


def test_an_interrupt_keeps_the_finished_images(command, tmp_path):
    assert command("--explainers", "mine.py:stop", "--metrics", "sparseness").exit_code == 130
    assert len(table(tmp_path / "evaluation/per_image.csv")) == 1


@pytest.mark.parametrize(
    "extra", [("--explainers", "shap"), ("--explainers", "mine:blue"), ("--metrics", "speed")]
)
def test_unknown_names_are_refused_before_any_work(command, tmp_path, extra):
    done = command(*extra)
    assert done.exit_code == 1 and "Unknown" in done.output and done.output.count("\n") == 1
    assert not (tmp_path / "evaluation").exists()


def test_removal_sets_the_fill_of_every_metric():
    model = bl.BayLime(toys.red_classifier())
    result = evaluate(model, PICTURES[:1], explainers=["baylime"], removal="mean", **QUICK)
    # A flat cell is its own mean, so hiding it changes nothing.
    assert result.rows[0].scores[GAP] == pytest.approx(0, abs=1e-6)
    assert result.rows[0].scores["comprehensiveness"] == pytest.approx(0, abs=1e-6)
    assert "fill: mean" in repr(result)


def test_a_function_that_edits_its_model_harms_no_other_explainer():
    def wreck(model, x, target):
        model.net.conv.weight.data.zero_()
        return x.detach()

    def gap(*explainers):
        result = evaluate(toys.red_classifier(), PICTURES[:1], explainers=explainers, **QUICK)
        return result.rows[-1].scores[GAP]

    assert gap(wreck, "saliency") == gap("saliency")


def test_agreement_refuses_a_map_of_the_uncropped_photo():
    with pytest.raises(ValueError, match="other proportions"):
        bl.metrics.agreement(toys.quick(toys.RedDetector()), toys.noise(32, 64))
