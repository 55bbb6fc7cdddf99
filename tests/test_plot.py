"""What the figure shows."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from toys import picture, quick, red_classifier

import baylime_torch as bl


def with_weights(weights, std):
    result = quick(red_classifier())
    covariance = torch.eye(16).double() * std**2
    return replace(
        result, posterior=replace(result.posterior, mean=weights.double(), covariance=covariance)
    )


def cell(axes, index):
    picture = np.asarray(axes.images[0].get_array())
    side = len(picture) // 4
    return picture[index // 4 * side + 5 :, index % 4 * side + 5 :][: side - 10, : side - 10]


def test_numbers_tie_bars_to_segments_and_uncertain_ones_are_hatched():
    weights = torch.zeros(16)
    weights[[5, 10, 3]] = torch.tensor([1.0, -0.5, 0.1])
    photo, heat, _, bars = with_weights(weights, 0.1).plot(top=3).axes
    assert (cell(photo, 5) == np.array(picture())[10, 10]).all()
    assert [label.get_text() for label in bars.get_yticklabels()] == ["5", "10", "3"]
    assert [bar.get_width() for bar in bars.patches] == pytest.approx([1, -0.5, 0.1])
    assert [bool(bar.get_hatch()) for bar in bars.patches] == [False, False, True]
    side = len(heat.images[0].get_array()) / 4
    for text in heat.texts:
        x, y = text.get_position()
        assert int(text.get_text()) == y // side * 4 + x // side
    (red, _, blue), (red_2, _, blue_2) = cell(heat, 5).mean((0, 1)), cell(heat, 10).mean((0, 1))
    assert red > blue and blue_2 > red_2
    assert np.ptp(cell(heat, 5)[..., 0]) == 0 and np.ptp(cell(heat, 3)[..., 0]) > 0.2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("value", "limit"), [(0.0, 1), (-0.3, 0.3)])
def test_zero_and_negative_explanations_keep_a_centred_scale(value, limit, tmp_path):
    figure = with_weights(torch.full((16,), value), 0).plot(tmp_path / "figure.png")
    assert figure.axes[2].get_ylim() == pytest.approx((-limit, limit))
    assert bl.read_image(tmp_path / "figure.png").size == (1200, 440)


def test_several_share_one_scale():
    small, large = (with_weights(torch.eye(16)[5] * size, 0.01) for size in (0.1, 2))
    axes = bl.plot_together([small, large]).axes
    assert axes[2].get_ylim() == axes[6].get_ylim() == (-2, 2)


def test_class_names_stay_text(tmp_path):
    replace(quick(red_classifier()), label=r"$\oops{$ <b>").plot(tmp_path / "figure.svg")
    assert r"$\oops{$ &lt;b&gt;" in (tmp_path / "figure.svg").read_text()
