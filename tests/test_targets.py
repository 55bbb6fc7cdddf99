"""Contrasts, boxes, pixels, similarities and functions, against planted models' exact weights."""

import json
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from click.testing import CliRunner
from PIL import Image
from torch import nn
from torchvision import transforms as T
from torchvision.ops import box_convert, box_iou
from toys import cells, exact_weights, noise, picture, seeded

import baylime_torch as bl
from baylime_torch.cli import main

SIDE, SEGMENTS = 24, cells(24, 3)
ONES = torch.ones(3, SIDE, SIDE)
MIX = (noise(9, 4, seed=3) - 0.5) * 2
BOX, MASK, VECTOR = (2.0, 4.0, 14.0, 20.0), SEGMENTS < 4, torch.tensor([1.0, -2, 0.5, 3])


class Planted(nn.Module):
    """Reads which of nine cells are shown, through a convolution, and returns `head` of that."""

    def __init__(self, head):
        super().__init__()
        self.pool, self.head = nn.Conv2d(3, 1, 8, 8, bias=False), head
        self.pool.weight.data.fill_(1 / 192)
        self.eval()

    def forward(self, x):
        return self.head(self.pool(x).flatten(1))


def logits(z):
    return z @ MIX.to(z) + z[:, :1] * z[:, 4:5] * torch.arange(4).to(z) / 2


def candidates(z):
    """Three boxes, of which the first widens with cell 1, and each one's three logits."""
    boxes = torch.tensor([BOX, (3, 4, 14, 18), (15, 2, 23, 12)]).to(z).repeat(len(z), 1, 1)
    boxes[:, 0, 2] += 5 * (z[:, 1] - 1)
    scores = torch.zeros(len(z), 3, 3).to(z)
    scores[:, 0, 1], scores[:, 1, 1] = 3 * z[:, 0] - z[:, 8] + 1.5, 0.5 + z[:, 3] / 2
    scores[:, 2, 0] = 1 + z[:, 2]
    return boxes, scores


def listed(z):
    boxes, scores = candidates(z)
    scores, labels = scores.softmax(2)[..., :2].max(2)
    return [
        {"boxes": b[s > 0.46], "scores": s[s > 0.46], "labels": c[s > 0.46]}
        for b, s, c in zip(boxes, scores, labels, strict=True)
    ]


def queried(z):
    boxes, scores = candidates(z)
    return SimpleNamespace(logits=scores, pred_boxes=box_convert(boxes, "xyxy", "cxcywh") / SIDE)


def best_match(z, least=0.0, score=lambda s: s.softmax(2)):
    boxes, scores = candidates(z)
    overlaps = torch.stack([box_iou(b, torch.tensor([BOX]).to(b))[:, 0] for b in boxes])
    scores = score(scores)[..., 1]
    return (overlaps * scores * (scores > least)).amax(1)


def maps(z, side=SIDE):
    """Class 1 follows each pixel's own cell and cell 8; class 2 the centre cell."""
    own = z[:, cells(side, 3).to(z.device)]
    centre = (cells(side, 3) == 4).to(z) * 6 * z[:, 4, None, None]
    return torch.stack([own * 0 + 1.5, 2 * own + z[:, 8, None, None], own * 0, centre], 1)


def mean_chance(z):
    return maps(z).softmax(1)[:, 1, MASK].mean(1)


def cosine(z):
    return torch.cosine_similarity(logits(z) + 1, VECTOR.double()[None])


def odds(z):
    chances = logits(z).softmax(1)
    return chances[:, 0] / (chances[:, 0] + chances[:, 2])


def two_labels(head):
    return bl.Classifier(Planted(head), labels=["cat", "dog"])


CASES = {
    "contrast": (lambda: Planted(logits), bl.Contrast(0, 2), odds),
    "contrast of probabilities": (
        lambda: Planted(lambda z: (logits(z) + torch.tensor([0, 0, 0, 40]).to(z)).softmax(1)),
        bl.Contrast(0, 2),
        odds,
    ),
    "torchvision's boxes": (
        lambda: Planted(listed),
        bl.Box(BOX, 1),
        partial(best_match, least=0.46),
    ),
    "DETR's boxes": (lambda: two_labels(queried), bl.Box(BOX, "dog"), best_match),
    "boxes with sigmoids": (
        lambda: bl.Classifier(Planted(queried), labels=["a", "b", "c"]),
        bl.Box(BOX, "b"),
        partial(best_match, score=torch.sigmoid),
    ),
    "pixels": (lambda: Planted(maps), bl.Pixels(MASK, 1), mean_chance),
    "coarse pixels": (
        lambda: Planted(lambda z: {"out": maps(z, 6)}),
        bl.Pixels(MASK, 1),
        mean_chance,
    ),
    "pixels' probabilities": (
        lambda: Planted(lambda z: SimpleNamespace(logits=maps(z).softmax(1))),
        bl.Pixels(MASK.numpy(), 1),
        mean_chance,
    ),
    "one map": (
        lambda: Planted(lambda z: maps(z)[:, 1:2] - 1.5),
        bl.Pixels(MASK, 1),
        lambda z: (maps(z)[:, 1, MASK] - 1.5).sigmoid().mean(1),
    ),
    "similarity": (lambda: Planted(lambda z: logits(z) + 1), bl.SimilarTo(VECTOR), cosine),
    "pooled similarity": (
        lambda: Planted(
            lambda z: {"last_hidden_state": z[..., None], "pooler_output": logits(z) + 1}
        ),
        bl.SimilarTo(VECTOR.numpy()[None]),
        cosine,
    ),
    "function": (
        lambda: Planted(lambda z: (logits(z), z)),
        lambda out: out[0] @ VECTOR + out[1][:, 0],
        lambda z: logits(z) @ VECTOR.double() + z[:, 0],
    ),
}
KINDS = ["contrast", "DETR's boxes", "pixels", "similarity", "function"]


def explain(model, target, device="cpu", **options):
    options = {"segments": SEGMENTS, "n_samples": 256, "preprocessed": True} | options
    return bl.BayLime(model, fill="gray", device=device).explain(ONES, target=target, **options)


@pytest.mark.parametrize("case", CASES)
def test_each_target_has_the_exact_weights(case, device):
    build, target, truth = CASES[case]
    result, exact = explain(build(), target, device), exact_weights(truth, 9)
    assert result.prediction == pytest.approx(float(truth(torch.ones(1, 9).double())), rel=1e-4)
    torch.testing.assert_close(
        result.samples.outputs, truth(result.samples.masks.double()), atol=1e-4, rtol=0
    )
    assert (result.weights - exact).abs().max() < 0.05 * exact.abs().max()
    assert list(result.trust) == ["gradcam"] and result.settings.device.startswith(device)
    assert result.settings.tuned


@pytest.mark.parametrize("case", KINDS)
def test_each_target_is_saved_extended_measured_and_shown(case, tmp_path):
    build, target, truth = CASES[case]
    explainer = bl.BayLime(build(), fill="gray", device="cpu", prior="integrated_gradients")
    ask = partial(explainer.explain, ONES, target=target, segments=SEGMENTS, preprocessed=True)
    short = ask(n_samples=32)
    short.save(tmp_path / "a.baylime")
    loaded = bl.load(tmp_path / "a.baylime")
    assert str(loaded) == str(short) and json.dumps(loaded.to_dict()) == json.dumps(short.to_dict())
    again = {}
    if case == "function":
        with pytest.raises(ValueError, match="again as target="):
            explainer.extend(loaded, ONES, 32, preprocessed=True)
        again = {"target": target}
    else:
        assert loaded.target == short.target
    longer = explainer.extend(loaded, ONES, 32, preprocessed=True, **again)
    torch.testing.assert_close(longer.weights, ask(n_samples=64).weights, atol=1e-5, rtol=0)
    assert ask(n_samples=32, until=bl.Tolerance(0.5)).settings.stopped == "tolerance"

    curve = bl.metrics.deletion(explainer, ONES, short, preprocessed=True, fill="gray")
    ends = truth(torch.tensor([[1.0] * 9, [0.0] * 9]).double())
    torch.testing.assert_close(curve.values[[0, -1]], ends, atol=1e-4, rtol=0)
    scores = bl.metrics.measure(explainer, ONES, short, preprocessed=True, fill="gray")
    assert scores["insertion_minus_deletion"] > 0
    assert loaded.overlay().shape[2] == 3


def test_several_kinds_share_their_calls_and_keep_their_own_outputs():
    targets = [1, bl.Contrast(0, 2), lambda out: out[:, 3]]
    explainer, net = partial(explain, prior=None, n_samples=64), Planted(logits)
    together = explainer(net, targets, until=bl.Tolerance(1e-9), max_samples=96)
    assert [r.settings.output for r in together] == ["probability", "probability", "value"]
    assert together[0].model_calls <= 96 + 8
    for result, target in zip(together, targets, strict=True):
        torch.testing.assert_close(
            result.samples.scores, explainer(net, target, n_samples=96).samples.scores
        )


def test_an_open_side_of_a_contrast_is_the_likeliest_other_class():
    first, second, *_ = logits(torch.ones(1, 9))[0].argsort(descending=True).tolist()
    model = bl.Classifier(Planted(logits), labels=["a, an", "b", "c", "d"])
    found = explain(model, [bl.Contrast(), bl.Contrast(None, first)], n_samples=8)
    assert [r.target for r in found] == [bl.Contrast(first, second), bl.Contrast(second, first)]
    assert explain(model, bl.Contrast("an", "c"), n_samples=8).label == "a rather than c"


@pytest.mark.parametrize("head", [listed, queried])
def test_a_detector_explains_its_most_confident_detections(head):
    ask = partial(explain, two_labels(head), n_samples=8)
    best = ask(None)
    assert best.target.box == pytest.approx(BOX, abs=1e-4) and best.label == "dog at (2, 4, 14, 20)"
    assert ask("cat").target.box == pytest.approx((15, 2, 23, 12), abs=1e-4)
    assert ask(bl.Box((16, 2, 23, 11))).target == bl.Box((16, 2, 23, 11), 0)
    assert [r.target.label for r in ask(bl.Top(9, above=0.7))] == [1, 0]


def test_a_segmentation_model_explains_its_largest_class_but_background():
    def mostly_background(z):
        return maps(z) + torch.tensor([0, -9, 0, 0]).view(4, 1, 1) * (SEGMENTS > 1)

    result = explain(Planted(mostly_background), None, n_samples=8)
    assert result.target == bl.Pixels(SEGMENTS < 2, 1)
    named = bl.Classifier(Planted(mostly_background), labels=["wall", "sky", "bed", "cat"])
    assert [r.target.label for r in explain(named, bl.Top(9), n_samples=8)] == [0, 1, 3]
    assert explain(named, "cat", n_samples=8).target.mask.equal(SEGMENTS == 4)


def test_boxes_and_masks_are_in_the_pixels_of_the_users_image(tmp_path):
    steps = T.Compose([T.Resize(SIDE), T.CenterCrop(SIDE), T.ToTensor()])
    image, theirs = Image.new("RGB", (96, 48), "white"), (28, 8, 52, 40)
    mask = np.zeros((48, 96), bool)
    mask[:, 24:72] = MASK.repeat_interleave(2, 0).repeat_interleave(2, 1)
    Image.fromarray(mask).save(tmp_path / "mask.png")

    def ask(head, target):
        explainer = bl.BayLime(bl.Classifier(Planted(head), preprocess=steps), fill="gray")
        return explainer, explainer.explain(image, target=target, segments=SEGMENTS, n_samples=16)

    explainer, result = ask(listed, None)
    assert result.target.box == pytest.approx(theirs)
    for target in (bl.Box(theirs, 1), bl.Box(BOX, 1, original=False)):
        torch.testing.assert_close(ask(listed, target)[1].weights, result.weights)
    assert explainer.extend(result, steps(image), 8, preprocessed=True).settings.n_samples == 24
    curve = bl.metrics.deletion(explainer, steps(image), result, preprocessed=True)
    assert float(curve.values[0]) == pytest.approx(result.prediction)
    with pytest.raises(ValueError, match="outside what the model sees"):
        ask(listed, bl.Box((0, 0, 20, 20), 1))
    for given in (mask, tmp_path / "mask.png", MASK):
        assert ask(maps, bl.Pixels(given, 1))[1].target.mask.equal(MASK)


def test_results_carry_over_to_another_crop_of_the_image(tmp_path):
    def ask(steps, target, **options):
        model = bl.Classifier(Planted(maps), preprocess=T.Compose([*steps, T.ToTensor()]))
        image, explainer = Image.new("RGB", (72, 24), "white"), bl.BayLime(model, fill="gray")
        return explainer.explain(image, target=target, segments=SEGMENTS, n_samples=64, **options)

    squash, crop = [T.Resize((SIDE, SIDE))], [T.CenterCrop(SIDE)]
    ask(crop, bl.Pixels(SEGMENTS < 3, 1)).save(tmp_path / "a.baylime")
    first = bl.load(tmp_path / "a.baylime")  # the top third of the middle third
    second = ask(squash, first.target, prior=first)
    assert second.target.mask.equal(SEGMENTS == 1)
    assert first.label == second.label == "class 1 over 11.1% of the image"
    middle = first.weights.view(3, 3).sum(1)
    moved = nn.functional.pad(middle[:, None], (1, 1)).flatten()
    torch.testing.assert_close(3 * second.prior.values[0], moved)
    expected = bl.metrics.agreement(second, moved)
    assert bl.metrics.agreement(second, first).cosine == pytest.approx(expected.cosine)
    assert bl.metrics.agreement(first, first.heatmap(original=True)).cosine == pytest.approx(1)
    assert "only 33% of the mask" in str(ask(crop, bl.Pixels(np.ones((24, 72), bool), 1)))


def test_the_top_view_leaves_out_negligible_segments():
    result = explain(Planted(lambda z: z), lambda z: z[:, 4] + z[:, 0] / 100)
    assert (result.overlay("top")[4, 4] == result.overlay("top")[4, 20]).all()


def test_a_box_that_is_cut_or_empty_says_so():
    model = bl.Classifier(Planted(listed), preprocess=T.Compose([T.CenterCrop(SIDE), T.ToTensor()]))
    ask = partial(bl.BayLime(model).explain, Image.new("RGB", (72, 24), "white"), n_samples=4)
    assert "only 25% of the box" in str(ask(target=bl.Box((0, 4, 32, 20), 1)))
    assert "detects no class 7 in this box" in str(ask(target=bl.Box((26, 4, 38, 20), 7)))


def test_a_detection_that_reaches_past_the_image_matches_itself():
    def head(z):
        return [{"boxes": [[-4, 2, 30, 9]], "labels": [1], "scores": [0.8]} for _ in z]

    assert explain(Planted(head), None, n_samples=4).prediction == pytest.approx(0.8)


def test_the_other_image_is_preprocessed_as_the_image_is(tmp_path):
    net, steps = Planted(lambda z: logits(z) + 1), T.Compose([T.ToTensor(), T.Normalize(0.2, 0.3)])
    first, second = picture(5, size=SIDE), picture(12, size=SIDE)
    second.save(tmp_path / "other.png")
    expected = torch.cosine_similarity(net(steps(first)[None]), net(steps(second)[None])).item()
    ask = partial(bl.BayLime(bl.Classifier(net, preprocess=steps)).explain, n_samples=8)
    results = [
        ask(first, target=bl.SimilarTo(tmp_path / "other.png")),
        ask(first, target=bl.SimilarTo(np.array(second))),
        ask(steps(first), target=bl.SimilarTo(steps(second)), preprocessed=True),
    ]
    assert [r.prediction for r in results] == pytest.approx([expected] * 3, abs=1e-5)
    assert results[0].label == "similarity to other.png"
    assert np.array_equal(results[0].target.photo, second)


@pytest.mark.parametrize(
    ("head", "target", "message"),
    [
        (logits, bl.Contrast(1, 1), "Give two classes"),
        (logits, bl.Contrast(1, 7), "Unknown class 7"),
        (logits, bl.Box(BOX, 1), "does not return detections"),
        (logits, bl.Pixels(MASK, 1), r"Pixels needs \(N, K, h, w\)"),
        (logits, bl.SimilarTo(torch.ones(5)), "has 4 numbers"),
        (logits, bl.SimilarTo(torch.zeros(4)), "not all zero"),
        (logits, lambda out: out, "one number for each"),
        (logits, lambda out: out.sum(), "one number for each"),
        (logits, lambda out: out[:, 0] * torch.nan, "NaN"),
        (logits, [bl.Top(2)], "Give it alone"),
        (lambda z: {"pooler_output": logits(z)}, None, "SimilarTo"),
        (lambda z: (logits(z), z), bl.SimilarTo(VECTOR), "output_key"),
        (lambda z: maps(z, 6), None, "task='segmentation'"),
        (maps, bl.Pixels(MASK[1:], 1), "has shape"),
        (maps, bl.Pixels(MASK & False, 1), "empty"),
        (maps, 2, "finds no class 2"),
        (lambda z: maps(z).sigmoid(), bl.Pixels(MASK, 1), "ambiguous"),
        (listed, bl.Box(BOX, "dog"), "no labels"),
        (listed, (2, 4, 14, 20), "classes or a box"),
        (listed, bl.Contrast(), "needs a classifier"),
        (listed, 5, "detects no class 5"),
        (queried, bl.Box(BOX, 2), "Unknown class 2"),
        (listed, bl.Top(1, above=0.999), "nothing above"),
    ],
)
def test_a_target_that_does_not_fit_names_the_cause(head, target, message):
    with pytest.raises(ValueError, match=message):
        explain(Planted(head), target, n_samples=8)


@pytest.mark.parametrize("box", [(1, 2, 3), (5, 5, 2, 9), (0, 0, 1, float("inf")), "abcd"])
def test_a_box_is_four_ordered_numbers(box):
    with pytest.raises(ValueError, match="x0 < x1"):
        bl.Box(box, 1)


def test_a_classifiers_scores_are_no_embedding():
    with pytest.raises(ValueError, match="task='embedding'"):
        explain(bl.Classifier(Planted(logits), labels=list("abcd")), bl.SimilarTo(VECTOR))


def test_raw_outputs_are_not_kept_from_batch_to_batch():
    alive, most = weakref.WeakSet(), []

    def head(z):
        alive.add(out := maps(z))
        most.append(len(alive))
        return out

    bl.BayLime(Planted(head), batch_size=4, prior=None).explain(
        ONES, target=bl.Pixels(MASK, 1), n_samples=128
    )
    assert len(most) > 32 and max(most) <= 4


def test_a_detector_that_enlarges_its_images_gets_small_batches():
    net = Planted(listed)
    net.transform = torchvision.models.detection.transform.GeneralizedRCNNTransform(
        800, 1333, [0], [1]
    )
    assert explain(net, None, n_samples=8).settings.batch_size == 1


def test_a_real_torchvision_detector_and_segmenter():
    models = torchvision.models
    small = {"weights_backbone": None, "num_classes": 3}
    detector = seeded(
        lambda: models.detection.fcos_resnet50_fpn(
            **small, min_size=64, max_size=64, score_thresh=0
        )
    )
    segmenter, x = (
        seeded(lambda: models.segmentation.lraspp_mobilenet_v3_large(**small)),
        noise(3, 64, 64),
    )
    ask = partial(bl.BayLime, precision="float32", prior=None)
    found = ask(detector).explain(x, n_samples=4)
    boxes, scores = map(detector([x])[0].get, ("boxes", "scores"))
    best = scores[torchvision.ops.box_area(boxes) > 0].max().item()
    assert found.prediction == pytest.approx(best, rel=1e-4)
    found = ask(segmenter).explain(x, target=bl.Pixels(cells(64) < 3, 2), n_samples=4)
    expected = segmenter(x[None])["out"].softmax(1)[0, 2, cells(64) < 3].mean().item()
    assert found.prediction == pytest.approx(expected, rel=1e-4)


def classifier():
    return bl.Classifier(Planted(logits), labels=list("abcd"))


def detector():
    return two_labels(queried)


def segmenter():
    return bl.Classifier(Planted(maps), labels=["background", "sky", "bed", "cat"])


def embedder():
    return bl.Classifier(Planted(logits), task="embedding")


@pytest.mark.parametrize(
    ("model", "options", "label", "listing"),
    [
        ("classifier", "--target a --against c", "a rather than c", "--against"),
        ("detector", "", "dog at (2, 4, 14, 20)", "cat at (15, 2, 23, 12): 0.787"),
        ("detector", "--box 15,2,23,11", "cat at (15, 2, 23, 11)", "--box"),
        ("segmenter", "", "sky over 88.9% of the image", "cat over 11.1%"),
        ("segmenter", "--mask mask.png --target bed", "bed over 44.4% of the image", "--mask"),
        ("embedder", "--similar-to other.png", "similarity to other.png", "--similar-to"),
    ],
)
def test_the_command_line(model, options, label, listing, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (SIDE, SIDE), "white").save("a.png")
    Image.fromarray(MASK.numpy()).save("mask.png")
    picture(size=SIDE).save("other.png")
    given = ["a.png", "--model", f"test_targets:{model}", "--samples", "16"]
    for said in (label, "Nothing is left to do"):
        run = CliRunner().invoke(main, ["explain", *given, *options.split(), "--out", "out"])
        assert run.exit_code == 0 and said in run.stdout, run.output
    assert [bl.load(file).label for file in tmp_path.rglob("*.baylime")] == [label]
    assert CliRunner().invoke(main, ["report", "out"]).exit_code == 0
    assert listing in CliRunner().invoke(main, ["check", *given]).stdout
    if ".png" in options:  # the same name with another content is another question
        for name in ("mask.png", "other.png"):
            Image.fromarray(~MASK.numpy()).save(name)
        run = CliRunner().invoke(main, ["explain", *given, *options.split(), "--out", "out"])
        assert run.exit_code != 0 and "another content" in run.output


def test_check_describes_a_photo_with_no_detection_and_one_target_is_given(tmp_path):
    Image.new("RGB", (SIDE, SIDE), "white").save(tmp_path / "a.png")
    given = ["check", str(tmp_path / "a.png"), "--model", "test_targets:segmenter"]
    run = CliRunner().invoke(main, [*given, "--target", "bed"])
    assert run.exit_code == 0 and "finds no bed" in run.stdout and "24 x 24" in run.stdout
    assert "Give one" in CliRunner().invoke(main, [*given, "--target", "a", "--target", "b"]).output
