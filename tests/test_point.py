import math

import numpy as np
import pandas as pd
import pytest
import torch
import toys
from scipy.integrate import quad
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_blobs
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from torch import nn

import baylime_torch as bl

X, Y = make_blobs(90, centers=[[0, 0], [2, 0], [0, 2]], random_state=0)


def least_squares(ex, outputs, sigma):
    points = ex.neighbours.numpy()
    root = np.exp(-np.square(points - ex.x.numpy()).sum(1) / sigma**2 / 2)
    design = np.c_[points, np.ones(len(points))] * root[:, None]
    return np.linalg.lstsq(design, outputs * root, rcond=None)[0][:-1]


def test_a_linear_function_gives_its_slopes_and_zero_line():
    ex = bl.explain_point(lambda p: p @ [3.0, -4.0] + 5, [1, 2], scale=[1, 10])
    assert ex.weights.tolist() == pytest.approx([3, -40])
    assert ex.boundary.normal.tolist() == pytest.approx([0.6, -0.8])
    assert ex.boundary.offset == pytest.approx(1)
    assert ex.surrogate([[7, 1]]).item() == pytest.approx(22)
    assert ex.r2 == pytest.approx(1)


@pytest.mark.parametrize("size", [1, 2, 10])
def test_neighbours_fill_the_ball_and_follow_the_seed(size):
    def neighbours(count, seed):
        return bl.explain_point(lambda p: p.sum(1), np.ones(size), 2, count, seed=seed).neighbours

    volumes = ((neighbours(4000, 0) - 1).norm(dim=1) / 2) ** size
    assert (volumes.sort().values - torch.linspace(0, 1, 4000)).abs().max() < 0.03
    assert neighbours(50, 0).equal(neighbours(99, 0)[:50])
    assert not neighbours(50, 0).equal(neighbours(50, 1))


@pytest.mark.parametrize("edge", [0.0, 0.6, 0.9])
@pytest.mark.parametrize("count", [100, 1000])
def test_intervals_cover_the_slope_of_a_step_found_by_integration(edge, count):
    def density(u):  # of the first coordinate, under exp(−d²) on the unit disc
        return math.exp(-u * u) * math.erf(math.sqrt(1 - u * u))

    slope = quad(lambda u: u * density(u), edge, 1)[0]
    truth = torch.tensor([slope / quad(lambda u: u * u * density(u), -1, 1)[0], 0])
    fits = [
        bl.explain_point(
            lambda p: p[:, 0] > edge, [0, 0], 1, count, target=1, labels=["in", "out"], seed=seed
        )
        for seed in range(150)
    ]
    errors = torch.stack([(ex.weights - truth) / ex.std for ex in fits])
    assert (errors.abs() < 1.96).double().mean(0).min() >= 0.89
    assert errors[:, 0].std() > 0.6


def test_probabilities_are_not_put_through_softmax_again():
    model = LogisticRegression().fit(X, np.array(["a", "b", "c"])[Y])
    for predict in (model, model.predict_proba, model.predict_log_proba):
        ex = bl.explain_point(predict, [1, 0.5], sigma=0.3, target="b")
        expected = least_squares(ex, model.predict_proba(ex.neighbours.numpy())[:, 1], 0.3)
        assert ex.weights.numpy() == pytest.approx(expected, abs=2e-3)
        assert ex.prediction == pytest.approx(model.predict_proba([[1, 0.5]])[0, 1])


@pytest.mark.parametrize("method", ["predict_proba", "predict", "decision_function"])
def test_every_method_of_a_classifier_finds_its_boundary(method):
    model = LogisticRegression().fit(X, np.where(Y == 1, 7.0, 3.0))
    normal, offset = model.coef_[0], model.intercept_[0]
    on_it = -offset * normal / (normal @ normal)
    ex = bl.explain_point(getattr(model, method), on_it + 0.005 * normal, 0.3, 5000)
    assert ex.label == "7.0"
    assert ex.boundary.normal.numpy() == pytest.approx(normal / np.linalg.norm(normal), abs=0.03)
    assert ex.boundary.normal.numpy() @ on_it + ex.boundary.offset == pytest.approx(0, abs=0.02)


def test_a_regressor_with_two_outputs_is_not_read_as_classes():
    model = LinearRegression().fit(X, X @ [[1, 2], [3, 4]])
    assert bl.explain_point(model, X[0], target=1).weights.tolist() == pytest.approx([2, 4])
    with pytest.raises(ValueError, match="Say which"):
        bl.explain_point(model, X[0])


def test_a_pandas_row_reaches_a_pipeline_that_picks_columns_by_name():
    frame = pd.DataFrame(X, columns=["age", "dose"])
    picker = make_column_transformer(("passthrough", ["dose"]))
    model = make_pipeline(picker, LinearRegression()).fit(frame, 2 * frame.dose)
    for row in (frame.iloc[3], frame.iloc[[3]]):
        ex = bl.explain_point(model, row)
        assert dict(zip(ex.names, ex.weights.tolist(), strict=True)) == pytest.approx(
            {"age": 0, "dose": 2}, abs=1e-6
        )


def test_a_module_is_run_in_evaluation_mode_and_left_as_found(device):
    net = toys.seeded(lambda: nn.Sequential(nn.Linear(3, 2), nn.Dropout())).train().to(device)
    state = torch.get_rng_state()
    ex = bl.explain_point(net, [4, -5, 6], target=1, output="log_odds", returns="logits")
    expected = (net[0].weight[1] - net[0].weight[0]).tolist()
    assert ex.weights.tolist() == pytest.approx(expected, abs=1e-4)
    assert net[1].training and torch.get_rng_state().equal(state)


def test_a_predict_that_writes_to_its_input_and_reuses_its_output_changes_nothing():
    x, shared = np.array([1.0, 2.0]), np.empty(7)

    def predict(points):
        points *= 2
        return np.sum(points, 1, out=shared[: len(points)])

    assert bl.explain_point(predict, x, 1, 49, batch_size=7).weights.tolist() == pytest.approx(
        [2, 2]
    )
    assert x.tolist() == [1, 2]


def test_a_firm_prior_holds_the_weights():
    prior = bl.Prior([5.0, -5.0], precision=1e9)
    ex = bl.explain_point(lambda p: p.sum(1), [0, 0], prior=prior)
    assert ex.weights.tolist() == pytest.approx([5, -5], abs=1e-3)


def test_a_flat_model_has_no_boundary():
    ex = bl.explain_point(lambda p: np.full(len(p), 3.0), [0, 0])
    assert not ex.weights.any() and ex.boundary is None and math.isnan(ex.r2)
    assert "undefined" in repr(ex) and ex._repr_png_().startswith(b"\x89PNG")


def test_the_drawn_boundary_is_the_chord_where_the_function_is_zero():
    ex = bl.explain_point(lambda p: p @ [3.0, -1.0] - 0.5, [1, 2], 1, scale=[1, 5])
    ends = ex.plot().axes[0].lines[0].get_xydata()
    assert ends @ [3, -1] == pytest.approx([0.5, 0.5])
    assert np.linalg.norm((ends - [1, 2]) / [1, 5], axis=1) == pytest.approx([1, 1])


@pytest.mark.parametrize("size", [1, 5])
def test_other_sizes_plot_with_their_names_as_text(size, tmp_path):
    names = [rf"$\cost{i}$" for i in range(size)]
    ex = bl.explain_point(lambda p: p.sum(1), np.zeros(size), feature_names=names)
    bars = ex.plot(tmp_path / "point.png").axes[1]
    assert sorted(tick.get_text() for tick in bars.get_yticklabels()) == names


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": [[0, 0], [1, 1]]}, "one vector"),
        ({"x": [0, math.nan]}, "NaN"),
        ({"x": torch.tensor([1e9, 0])}, "is lost in"),
        ({"radius": 0}, "radius is 0"),
        ({"sigma": 1e-3}, "too few neighbours"),
        ({"scale": [1, 2, 3]}, "2 features"),
        ({"n_samples": 10**9}, "number of samples"),
        ({"prior": bl.Prior([1.0])}, "each of 2 features"),
        ({"output": "log_odds"}, "returns a value"),
        ({"predict": lambda p: p[:3]}, "for each input"),
        ({"predict": lambda p: np.where(p[:, 0] > 0, np.nan, 1)}, "NaN or infinite"),
        ({"predict": lambda p: 0.2 + p / 10}, "Declare returns="),
        ({"predict": lambda p: (p[:, 0] > 0) + 4, "target": 1}, "never chose 1"),
        ({"predict": LogisticRegression().fit(X, Y + 1), "target": 1}, "both a class and"),
        ({"predict": SVC(decision_function_shape="ovo").fit(X, Y)}, "pairs of classes"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        bl.explain_point(**{"predict": lambda p: p.sum(1), "x": [0, 0]} | arguments)
