"""What figures and overlays show."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import toys
from matplotlib.figure import Figure
from toys import picture, quick, red_classifier

import baylime_torch as bl


def with_weights(weights, std):
    result = quick(red_classifier())
    covariance = torch.eye(16).double() * std**2
    return replace(
        result, posterior=replace(result.posterior, mean=weights.double(), covariance=covariance)
    )


def three_weights(size=1.0):
    """Segment 5 raises the output, 10 lowers it, and 3 is uncertain."""
    weights = torch.zeros(16)
    weights[[5, 10, 3]] = torch.tensor([1.0, -0.5, 0.15])
    return with_weights(size * weights, 0.1 * size)


def planted(function, **options):
    model = toys.mask_model(function, toys.cells())
    options = {"prior": None} | options
    return quick(model, torch.ones(3, 32, 32), explain={"target": 1}, **options)


def cell(picture, index):
    """Return the inside of one of the 16 cells, as floats."""
    side, edge = len(picture) // 4, len(picture) // 32
    rows, columns = (slice(at * side + edge, (at + 1) * side - edge) for at in divmod(index, 4))
    return np.asarray(picture)[rows, columns].astype(float)


def warmth(picture):
    """Return each cell's mean red minus blue."""
    return np.array([(cell(picture, at) @ [1, 0, -1]).mean() for at in range(16)])


def texts(figure):
    return [text.get_text() for text in figure.texts]


def test_numbers_tie_bars_to_segments():
    photo, heat, bars = three_weights().plot(top=3).axes
    assert (cell(photo.images[0].get_array(), 5) == np.array(picture())[10, 10]).all()
    assert [label.get_text() for label in bars.get_yticklabels()] == ["5", "10", "3"]
    assert [bar.get_width() for bar in bars.patches] == pytest.approx([1, -0.5, 0.15])
    assert [min(bar.get_facecolor()) > 0.6 for bar in bars.patches] == [False, False, True]
    assert len(heat.texts) == 3
    for text in heat.texts:
        x, y = text.get_position()
        assert int(text.get_text()) == toys.cells()[round(y), round(x)]


def test_only_weights_have_colour_whatever_the_photos():
    ex = three_weights()
    orange = replace(ex, photo=torch.tensor([213, 94, 0]).byte().expand(32, 32, 3))
    for heat in (ex.overlay(), orange.overlay()):
        assert heat.shape == (32, 32, 3) and heat.dtype == np.uint8
        assert warmth(heat)[5] > 150 and warmth(heat)[10] < -50
        assert not np.ptp(heat[~np.isin(toys.cells(), [3, 5, 10])], axis=1).any()


def test_equal_weights_look_alike_on_dark_and_bright_parts():
    halves = (torch.arange(256) >= 128).view(1, -1, 1).expand(256, 256, 3).byte() * 255
    ex = quick(red_classifier(), torch.ones(3, 256, 256), explain={"segments": toys.cells(256)})
    fit = replace(
        ex.posterior, mean=torch.ones(16).double(), covariance=torch.eye(16).double() / 99
    )
    heat = replace(ex, photo=halves, posterior=fit).overlay()
    assert cell(heat, 4).mean((0, 1)) == pytest.approx(cell(heat, 7).mean((0, 1)), abs=2)


def test_an_uncertain_segment_recedes():
    sure, unsure = (with_weights(torch.eye(16)[3], std).overlay() for std in (0.1, 1))
    assert 0 < warmth(unsure)[3] < 0.4 * warmth(sure)[3]


def test_negligible_weights_look_negligible_unless_a_limit_is_given():
    ex = three_weights(0.001)
    assert np.abs(warmth(ex.overlay())).max() < 8
    assert warmth(ex.overlay(limit=0.001))[5] > 150
    assert ex.draw(Figure().subplots(), "bars").get_xlim()[1] >= 0.05


def test_where_no_mask_moves_the_probability_the_log_odds_are_shown():
    ex = planted(lambda z: 12 + 2 * z[:, 5] - z[:, 10])
    figure, warning = ex.plot(), "No mask moves the probability by more than"
    assert warning in repr(ex) and warning in "".join(texts(figure))
    assert repr(ex).split("log_odds")[1].split("\n")[2].split()[:2] == ["5", "+2.0000"]
    _, pale, refit, bars = figure.axes
    assert np.abs(warmth(pale.images[0].get_array())).max() < 2
    assert warmth(refit.images[0].get_array())[5] > 150 and "log-odds" in bars.get_xlabel()
    assert [bar.get_width() for bar in bars.patches[:2]] == pytest.approx([2, -1], abs=0.01)
    assert "log-odds" not in repr(planted(lambda z: 2 * z[:, 5]))


def test_small_weights_of_an_output_that_moves_are_not_called_unmoved():
    ex = planted(lambda z: 3 * z.sum(1) - 45)  # the class needs nearly all of the image
    assert "Every weight is under 0.02" in repr(ex) and "No mask" not in repr(ex)


def test_many_small_segments_that_share_a_large_effect_are_not_negligible():
    fine = torch.arange(1024).view(32, 32)
    model = toys.mask_model(lambda z: (z[:, :128].sum(1) - 64) / 20, fine)
    explain = {"segments": fine, "target": 1, "n_samples": 2048}
    ex = quick(model, torch.ones(3, 32, 32), explain=explain, prior=None, estimator="linear")
    assert ex.weights.max() < 0.02 and "log-odds" not in repr(ex)
    assert (ex.overlay()[:4] @ [1, 0, -1]).mean() > 150


def test_the_top_view_keeps_the_top_positive_segments_alone():
    ex = three_weights()
    for top, kept in ((1, [5]), (5, [3, 5])):
        same = (ex.overlay("top", top=top) == ex.overlay("photo")).all(-1)
        assert (same == np.isin(toys.cells(), kept)).all()


def test_the_prior_and_what_it_changed_can_be_drawn():
    maps = {"column": (toys.cells() % 4 == 1).float(), "corner": (toys.cells() == 15).float()}
    ex = planted(lambda z: z[:, 1::4].sum(1) - 2, prior=maps)
    assert (warmth(ex.overlay("prior")) > 100).tolist() == [at % 4 == 1 for at in range(16)]
    assert warmth(ex.refit("corner").overlay("prior")).argmax() == 15
    titles = [axes.get_title() for axes in ex.plot(views=["prior", "change"]).axes]
    assert [title[:13] for title in titles] == ["Prior: column", "Prior: corner", "What the prio"]
    change = warmth(ex.refit(bl.Prior(torch.eye(16)[15] / 4, 1e6)).overlay("change"))
    assert change[15] > 150 and change[5] < -50 and abs(change[0]) < 20
    with pytest.raises(ValueError, match="has none"):
        ex.refit(None).overlay("prior")


@pytest.mark.parametrize("view", ["photo", "weights", "top", "prior"])
def test_draw_shows_the_overlay_on_the_users_axes_and_leaves_the_others(view):
    ex, figure = three_weights(), Figure()
    left, right = figure.subplots(1, 2)
    assert ex.draw(left, view, title="$a^", cmap="PiYG") is left and left.get_title() == "$a^"
    drawn, expected = left.images[0].get_array(), ex.overlay(view, cmap="PiYG")
    assert warmth(drawn) == pytest.approx(warmth(expected), abs=12)
    assert figure.axes == [left, right] and not right.has_data()
    assert left.get_xlim() == (-0.5, 31.5)


def test_a_colour_map_reaches_the_map_and_the_bars():
    _, heat, bars = three_weights().plot(cmap="PiYG", title="Mine").axes
    assert cell(heat.images[0].get_array(), 5).mean((0, 1)).argmax() == 1
    assert np.argmax(bars.patches[0].get_facecolor()[:3]) == 1
    assert texts(heat.figure) == ["Mine", ""]


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"view": "bars"}, "view"), ({"cmap": "nope"}, "nope"), ({"limit": -1}, "limit")],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        three_weights().overlay(**options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("value", "limit"), [(0.0, 0.05), (-0.3, 0.3)])
def test_zero_and_negative_explanations_keep_a_centred_scale(value, limit, tmp_path):
    figure = with_weights(torch.full((16,), value), 0).plot(tmp_path / "figure.png")
    assert figure.axes[1].child_axes[0].get_xlim() == pytest.approx((-limit, limit))
    assert bl.read_image(tmp_path / "figure.png").width > 1200


def test_several_stand_in_a_named_grid_on_one_scale():
    several = [three_weights(size) for size in (0.1, 2, 1)]
    figure = bl.plot_together(several, names=["a", "b", "$c^"], columns=2)
    *panels, scale = figure.axes
    assert scale.get_xlim() == (-2, 2) and {"a", "b", "$c^"} < set(texts(figure))
    faint, strong, _ = (warmth(axes.images[0].get_array())[5] for axes in panels)
    assert faint < 0.1 * strong
    a, b, c = (axes.get_position() for axes in panels)
    assert a.y0 == b.y0 > c.y0 and a.x0 == c.x0 < b.x0
    assert len({axes.get_xlim() for axes in bl.plot_together(several, views=["bars"]).axes}) == 1
    own = bl.plot_together(several, shared=False).axes
    assert [axes.child_axes[0].get_xlim()[1] for axes in own] == pytest.approx([0.1, 2, 1])
    with pytest.raises(ValueError, match="as many names"):
        bl.plot_together(several, names=["a"])


def test_to_dict_is_strict_json_with_a_row_for_each_segment():
    ex = quick(red_classifier(), explain={"segments": 3 * toys.cells() + 10})
    values = json.loads(json.dumps(ex.to_dict(), allow_nan=False))
    assert (values["label"], values["prediction"]) == ("red", ex.prediction)
    rows = values["segments"]
    assert [row["segment"] for row in rows] == ex.segment_labels.tolist()
    assert [row["weight"] for row in rows] == ex.weights.tolist()
    assert [row["low"] for row in rows] == ex.interval()[0].tolist()
    assert (rows[6]["area"], rows[6]["centre"], rows[5]["certain"]) == (64, [19.5, 11.5], True)
    assert planted(lambda z: 0 * z[:, 0]).to_dict()["r2"] is None


def test_class_names_stay_text(tmp_path):
    replace(quick(red_classifier()), label=r"$\oops{$ <b>").plot(tmp_path / "figure.svg")
    assert r"$\oops{$ &lt;b&gt;" in (tmp_path / "figure.svg").read_text()
