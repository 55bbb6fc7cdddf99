"""Figures, pictures, summaries and plain values show what a target asked."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import toys
from matplotlib.figure import Figure
from PIL import Image
from torchvision import transforms as T

import baylime_torch as bl

# The model sees the middle 128 x 128 pixels of a 192 x 128 image, at half the size.
STEPS = T.Compose([T.Resize(64), T.CenterCrop(64), T.ToTensor()])
BOX, SEEN_BOX = (48, 32, 112, 96), (8, 16, 40, 48)
MASK = np.zeros((128, 192), bool)
MASK[32:96, 48:112] = True
NAMES = ["Staffordshire bullterrier, staffie", "American Staffordshire terrier", "pug"]


def scores(x):
    return torch.stack([4 * x[:, 0, :16].mean((1, 2)), x[:, 0].mean((1, 2)), x[:, 1, 0, 0]], 1)


def detector(x):
    boxes, labels = torch.tensor([SEEN_BOX]).float(), torch.tensor([2])
    return [{"boxes": boxes, "labels": labels, "scores": row[1:2]} for row in scores(x)]


CASES = {
    "contrast": (scores, bl.Contrast(0, 1)),
    "box": (detector, bl.Box(BOX, "pug")),
    "pixels": (lambda x: x * torch.tensor([1.0, 2, 3]).view(3, 1, 1), bl.Pixels(MASK, "pug")),
    "similarity": (scores, bl.SimilarTo(Image.new("RGB", (80, 64), "lime"), "sky")),
    "vector": (scores, bl.SimilarTo(torch.ones(3))),
    "function": (scores, lambda out: out[:, 0]),
}


def asked(case):
    net, target = CASES[case]
    labels = None if isinstance(target, bl.SimilarTo) else NAMES
    model = bl.Classifier(net, preprocess=STEPS, labels=labels)
    image = Image.new("RGB", (192, 128), (200, 150, 100))
    explain = {"target": target, "segments": toys.cells(64), "n_samples": 32}
    return toys.quick(model, image, explain=explain, prior=None)


def black_bounds(picture):
    """Return the (x0, y0, x1, y1) around the black pixels, which must form a hollow frame."""
    black = ~np.asarray(picture).any(-1)
    x0, y0, x1, y1 = Image.fromarray(black).getbbox()
    assert black[[y0, y1 - 1], x0:x1].all() and not black[(y0 + y1) // 2, (x0 + x1) // 2]
    return x0, y0, x1, y1


def words(figure):
    return " ".join(text.get_text() for text in figure.texts).replace("\n", " ")


@pytest.mark.parametrize("case", ["box", "pixels"])
def test_the_box_or_mask_is_outlined_where_it_lies_at_every_size(case, tmp_path):
    asked(case).save(tmp_path / "a.baylime")
    ex = bl.load(tmp_path / "a.baylime")
    for view in ("photo", "weights", "top"):
        assert black_bounds(ex.overlay(view)) == SEEN_BOX
        assert black_bounds(ex.overlay(view, original=True)) == BOX
    panels = [*ex.plot().axes[:2], bl.plot_together([ex]).axes[0], ex.draw(Figure().subplots())]
    for drawn in (axes.images[0].get_array() for axes in panels):
        assert np.array(black_bounds(drawn)) * 64 / len(drawn) == pytest.approx(SEEN_BOX, abs=0.2)
    assert (ex.photo == torch.tensor([200, 150, 100])).all()


def test_a_box_that_reaches_past_the_picture_is_outlined_at_its_edge():
    ex = replace(asked("box"), target=bl.Box((-5, 10, 30, 99), 2, original=False))
    assert black_bounds(ex.overlay()) == (0, 10, 30, 64)


def test_a_contrast_names_both_classes_even_in_a_small_panel():
    ex = asked("contrast")
    sentence = "speak for Staffordshire bullterrier, and negative ones for American Staffordshire"
    assert sentence in repr(ex) and sentence in words(ex.plot())
    assert words(bl.plot_together([ex])).split()[:3] == ["Staffords…", "vs", "American"]
    ends = {
        text.get_text(): text.xy[0] for text in ex.draw(Figure().subplots()).child_axes[0].texts
    }
    assert ends == {"for Staffordshire\nbullterrier": 1, "for American\nStaffordshire…": 0}


def test_the_other_image_stands_beside_the_heat_map():
    ex, vector = asked("similarity"), asked("vector")
    assert ex.overlay("other").shape == (64, 64, 3) and (ex.overlay("other") == [0, 255, 0]).all()
    for axes in (ex.plot().axes[1], bl.plot_together([ex, vector]).axes[1]):
        assert (axes.images[0].get_array() == [0, 255, 0]).all()
    assert len(vector.plot().axes) == 3
    with pytest.raises(ValueError, match="has none"):
        vector.overlay("other")


@pytest.mark.parametrize(
    ("case", "quantity", "target"),
    [
        (
            "contrast",
            "probability",
            {"kind": "Contrast", "a": 0, "b": 1, "names": ["Staffordshire bullterrier", NAMES[1]]},
        ),
        ("box", "detection score", {"kind": "Box", "box": [*BOX], "label": 2, "original": True}),
        (
            "pixels",
            "mean probability",
            {"kind": "Pixels", "label": 2, "original": False, "area": 1024, "bounds": [*SEEN_BOX]},
        ),
        ("similarity", "cosine", {"kind": "SimilarTo", "name": "sky"}),
        ("vector", "cosine", {"kind": "SimilarTo", "name": "the given vector"}),
        ("function", "value", {"kind": "function", "name": "function"}),
    ],
)
def test_the_quantity_is_named_and_the_target_is_plain(case, quantity, target):
    ex = asked(case)
    values = json.loads(json.dumps(ex.to_dict(), allow_nan=False))
    assert (values["quantity"], values["target"]) == (quantity, target)
    assert repr(ex).startswith(f"{ex.label}: {quantity} {ex.prediction:.3g}\n")
    assert ex.plot().axes[-1].get_xlabel() == f"weight, in {quantity}"


def test_a_detection_that_no_mask_moves_is_pale_and_says_so():
    def steady(x):
        return detector(0.9 + x / 1000)

    ex = toys.quick(steady, torch.ones(3, 64, 64), explain={"segments": toys.cells(64)}, prior=None)
    assert "No mask moves the detection score" in repr(ex) and "log-odds" not in repr(ex)
    assert np.ptp(ex.overlay(), axis=2).max() < 4
