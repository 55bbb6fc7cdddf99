"""Outputs are read as declared or by one rule, and refused where two readings differ."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import toys
from torch import nn
from toys import RedDetector, picture, seeded, tensor

import baylime_torch as bl

quick = partial(toys.quick, explain={"preprocessed": True})
LOGITS = RedDetector()(tensor(picture())[None]).detach()[0]  # about (0, 2)


class Then(RedDetector):
    def __init__(self, after):
        super().__init__()
        self.after = after

    def forward(self, x, *args):
        return self.after(super().forward(x), *args)


class TwoHeads(RedDetector):
    def __init__(self, width):
        super().__init__()
        self.projection = seeded(lambda: nn.Linear(2, width))

    def forward(self, x):
        return (y := super().forward(x)), self.projection(y)


REFUSED = {
    "a wider embedding": (TwoHeads(32), "output_key"),
    "a narrower head": (TwoHeads(1), "output_key"),
    "two nested heads": (Then(lambda y: ([y, -y], y.repeat(1, 9))), "output_key"),
    "class numbers": (Then(lambda y: y.argmax(1) + 2), "class numbers"),
    "class numbers as floats": (Then(lambda y: y.argmax(1).float() + 2), "class numbers"),
    "ranked class numbers": (Then(lambda y: y.argsort(1) + 1), "class numbers"),
    "percentages": (Then(lambda y: 100 * y.softmax(1)), "percentages"),
    "quantised probabilities": (Then(lambda y: (255 * y.softmax(1)).round()), "0 to 255"),
    "an age": (Then(lambda y: 30 + y[:, 1]), "task='regression'"),
    "a temperature": (Then(lambda y: y[:, 1] - 40), "task='regression'"),
    "a similarity": (Then(lambda y: y[:, 1] / 10 + 0.2), "task='regression'"),
    "similarities": (Then(lambda y: y / 10 + 0.25), "task='regression'"),
    "independent sigmoids": (Then(torch.sigmoid), "task='multilabel'"),
    "one prompt": (
        bl.Classifier(Then(lambda y, text: y @ text.T), forward_args=torch.tensor([[0.0, 1]])),
        "forward_args",
    ),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_what_is_no_class_score_is_refused_with_a_way_out(kind):
    model, way_out = REFUSED[kind]
    with pytest.raises(ValueError, match=way_out):
        quick(model)


@pytest.mark.parametrize(
    ("after", "declared", "prediction", "words"),
    [
        (lambda y: y, {}, LOGITS.softmax(0)[1], "logits of classes that exclude"),
        (lambda y: ({"logits": y}, y.repeat(1, 9)), {}, LOGITS.softmax(0)[1], "logits of"),
        (lambda y: y.softmax(1), {}, LOGITS.softmax(0)[1], "probabilities of classes"),
        (torch.sigmoid, {"task": "multilabel"}, LOGITS[1].sigmoid(), "independent labels"),
        (lambda y: y[:, 1].sigmoid(), {}, LOGITS[1].sigmoid(), "probabilities of class 1"),
        (lambda y: 30 + y[:, 1], {"task": "regression"}, 30 + LOGITS[1], "plain values"),
    ],
)
def test_the_summary_says_how_the_output_was_read(after, declared, prediction, words):
    result = quick(bl.Classifier(Then(after), **declared))
    assert result.prediction == pytest.approx(float(prediction), rel=1e-4)
    assert words in str(result)


def test_small_logits_are_known_by_the_layer_that_gives_them():
    net = RedDetector()
    net.fc.weight.data /= 20
    net.fc.bias.data.fill_(0.1)
    expected = net(tensor(picture())[None]).softmax(1)[0, 1].item()
    assert quick(net).prediction == pytest.approx(expected, rel=1e-5)


def test_an_inferred_reading_is_held_against_later_batches():
    calls = []

    def model(x):
        calls.append(len(x))
        return RedDetector()(x).softmax(1) * (1 if len(calls) < 5 else 0.5)

    with pytest.raises(ValueError, match="task='multilabel'"):
        quick(model, batch_size=8)


@pytest.mark.parametrize(
    ("problem", "prediction"),
    [("multi_label_classification", (LOGITS[1] + 1).sigmoid()), ("regression", LOGITS[1] + 1)],
)
def test_a_hugging_face_problem_type_is_used(problem, prediction):
    net = Then(lambda y: SimpleNamespace(logits=y + 1))
    net.config = SimpleNamespace(problem_type=problem)
    for model in (net, lambda x: net(x).logits):
        result = toys.quick(model, explain={"target": 1})
        assert result.prediction == pytest.approx(float(prediction), rel=1e-4)


def test_one_module_has_one_prediction_for_an_image_and_a_point():
    net = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(12, 3)))
    x = 10 * toys.noise(3, 2, 2)
    image = bl.BayLime(net).explain(x, segments=toys.cells(2, 2), n_samples=8)
    point = bl.explain_point(net, x.flatten(), scale=0.1, n_samples=64)
    assert image.prediction == pytest.approx(point.prediction, rel=1e-5)
    assert image.prediction == pytest.approx(net(x[None]).softmax(1).max().item(), rel=1e-5)
