"""Patterns and comparisons, on models whose reliance on red and green cells is known."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from audits import baylime, cells_audit, table
from scipy import stats

import baylime_torch as bl
from baylime_torch.batch import patterns
from baylime_torch.batch.evidence import effects_of
from baylime_torch.bayes.effects import differing


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("kind", ["features", "appearance"])
@pytest.mark.parametrize("bias", [-2, 25])  # the second saturates the probability
def test_patterns_are_the_planted_cells_ranked_by_their_evidence(kind, bias):
    cells_audit("out", red=4, green=1.5, bias=bias, opaque=kind == "appearance")
    red, green = bl.find_patterns("out")
    assert (red.label, red.rank, green.rank, red.grouped_by) == ("hit", 1, 2, kind)
    assert {m.name: m.segments for m in red.members} == {f"{n:02}": (2 * n,) for n in range(6)}
    assert {m.segments for m in green.members} == {(15,)} and len(green.members) == (
        6 if bias < 0 else 12
    )
    images = len(green.members)
    assert red.share == 6 / images and red.evidence == pytest.approx(24 / (24 + 1.5 * images), 0.05)
    assert (red.effect, green.effect) == pytest.approx((4, 1.5), 0.08)
    interval = stats.ttest_1samp([m.effect for m in red.members], 0).confidence_interval()
    assert (red.low, red.high) == pytest.approx(interval)
    assert (red.place, green.place) == ("no fixed place", "bottom right")
    assert red.error_rate == pytest.approx(2 / 6)


def test_the_table_holds_what_python_returns():
    cells_audit("out", red=4, green=3)
    assert "hit, pattern 1: 60% of the evidence, in 12 images" in baylime("report", "out").stdout
    rows = table("out/report/patterns.csv")
    found = [(p, member) for p in bl.find_patterns("out") for member in p.members]
    assert [(r["class"], int(r["rank"]), r["name"]) for r in rows] == [
        (p.label, p.rank, member.name) for p, member in found
    ]
    for row, (pattern, member) in zip(rows, found, strict=True):
        numbers = [float(row[column]) for column in ("effect", "mean_effect", "low", "share")]
        assert numbers == pytest.approx(
            [member.effect, pattern.effect, pattern.low, pattern.share], 1e-5
        )


def test_segments_beyond_the_clustered_ones_join_their_groups(monkeypatch):
    cells_audit("out", red=4, green=3)
    whole = [{m.name for m in pattern.members} for pattern in bl.find_patterns("out")]
    monkeypatch.setattr(patterns, "_MOST_CLUSTERED", 8)
    assert [{m.name for m in pattern.members} for pattern in bl.find_patterns("out")] == whole


def test_files_of_version_1_have_patterns_by_appearance():
    shutil.copytree(Path(__file__).parent / "data/audit_version_1/audit", "old")
    [pattern] = bl.find_patterns("old")
    assert pattern.grouped_by == "appearance"
    assert sorted(member.segments for member in pattern.members) == [(1,), (2,), (3,)]


def test_a_model_that_nothing_moves_has_no_pattern():
    cells_audit("out", red=0, green=0)
    assert bl.write_report("out").patterns == []


def test_effects_are_the_weights_in_log_odds():
    def score(z):
        return 12 + 3 * z[:, 0] + 2 * z[:, 1] * z[:, 2] - z[:, 3]

    labels = toys.cells(per_side=3)
    options = {"segments": labels, "n_samples": 256, "target": 1}
    ex = toys.quick(toys.mask_model(score, labels), torch.ones(3, 32, 32), explain=options)
    assert ex.weights.abs().max() < 1e-4
    np.testing.assert_allclose(effects_of(ex), toys.exact_weights(score, 9), atol=0.1)


def test_two_fits_of_the_same_weights_differ_one_time_in_twenty():
    fit = replace(toys.quick(toys.red_classifier()).posterior, covariance=torch.eye(16).double())
    draws = torch.randn(2000, 2, 16, generator=torch.Generator().manual_seed(0)).double()
    alarms = [differing(replace(fit, mean=a), replace(fit, mean=b)).any() for a, b in draws]
    assert 0.035 < np.mean(alarms) < 0.065


def test_a_comparison_finds_what_went_and_what_grew():
    cells_audit("before", red=4, green=3)
    cells_audit("after", red=0, green=3)
    os.rename("after/03.baylime", "after/renamed.baylime")
    os.remove("after/11.baylime")
    said = baylime("compare", "before", "after").stdout
    assert "0 of 11 predictions changed" in said and "1 results only before" in said
    rows = table("after/comparison/changes.csv")
    assert [row["differs"] for row in rows] == ["True"] * 6 + ["False"] * 5
    assert all(str(2 * n) in rows[n]["differing_segments"].split() for n in range(6))
    shifts = {s.pattern.place: s for s in bl.compare("before", "after").patterns}
    red, green = shifts.pop("no fixed place"), shifts.pop("bottom right")
    assert (red.verdict, green.verdict, shifts) == ("went", "grew", {})
    assert (red.before, red.after) == pytest.approx((4 / 7, 0), abs=0.04)
    assert {s.verdict for s in bl.compare("after", "before").patterns} == {"new", "shrank"}
    same = bl.compare("before", "before", "same")
    assert {s.verdict for s in same.patterns} == {"no clear change"}
    assert {change.segments for change in same.changes} == {()}


def test_a_comparison_lists_changed_predictions_and_bears_other_segments():
    cells_audit("before", red=4, green=0)
    cells_audit("after", red=0, green=0)
    made = bl.compare("before", "after")
    assert [change.prediction_changed for change in made.changes] == [True] * 6 + [False] * 6
    assert [shift.verdict for shift in made.patterns] == ["went"]
    assert "Errors: 8 before and 10 after" in str(made)
    cells_audit("coarse", red=4, green=0, segments="grid:4")
    made = bl.compare("before", "coarse")
    assert {shift.verdict for shift in made.patterns} == {"not comparable"}
    assert "could not be compared, because their pictures or segments differ" in str(made)
    for file in Path("before").glob("??.baylime"):
        bl.load(file).refit(output="log_odds").save(f"odds/{file.name}")
    assert "could not be compared, because they explain another --output" in str(
        bl.compare("before", "odds")
    )


def test_a_slight_change_is_no_verdict_however_certain():
    cells_audit("before", red=4, green=3)
    cells_audit("after", red=3.8, green=3)
    shifts = bl.compare("before", "after").patterns
    assert any(s.high < 0 for s in shifts) and {s.verdict for s in shifts} == {"no clear change"}


def test_a_segment_that_is_only_a_little_like_a_group_is_left_out():
    points = np.eye(3)[[0] * 8 + [1]]
    points[-1] = [0.5, 0.75**0.5, 0]
    assert patterns._cluster(points, 0.3)[0].tolist() == [0] * 8 + [-1]


def test_what_cannot_be_compared_is_refused_and_no_site_is_replaced():
    cells_audit("before", red=4, green=3)
    ex = bl.load("before/00.baylime")
    replace(ex, settings=replace(ex.settings, input_digest="other")).save("other/x.baylime")
    replace(ex, label="renamed").save("renamed/00.baylime")
    assert "share no image" in baylime("compare", "before", "other").stderr
    assert "name their classes differently" in baylime("compare", "before", "renamed").stderr
    baylime("report", "before")
    refused = baylime("compare", "before", "before", "--out", "before/report")
    assert "is no comparison's" in refused.stderr


def test_detections_are_grouped_by_class_and_other_targets_by_name():
    ex = toys.quick(toys.red_classifier(), prior=None)
    kinds = {
        "dog at (1, 2, 3, 4)": bl.Box((1, 2, 3, 4), 7),
        "dog at (2, 2, 9, 9)": bl.Box((2, 2, 9, 9), 7),
        "sky over 12% of the image": bl.Pixels(toys.cells() > 1, 3),
        "sky over 5% of the image": bl.Pixels(toys.cells() > 9, 3),
    }
    pairs = [*kinds.items(), *[("similarity to b", bl.SimilarTo(torch.ones(3), "b"))] * 2]
    for at, (label, target) in enumerate([*pairs, *[("a rather than b", bl.Contrast(0, 1))] * 2]):
        replace(ex, label=label, target=target, predicted_class=None).save(f"out/{at}.baylime")
    found = {(p.target, p.label) for p in bl.write_report("out").patterns}
    assert found == {(7, "dog"), (3, "sky"), (-1, "similarity to b"), (-1, "a rather than b")}
    assert len(bl.compare("out", "out").changes) == 8
