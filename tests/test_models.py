"""The models that people really have give the planted answer, and are left as found."""

import copy
import threading
from collections import namedtuple
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
import toys
from torch import nn
from toys import RedDetector, picture, tensor

import baylime_torch as bl
from baylime_torch.models.classifier import find_target

quick = partial(toys.quick, estimator="linear")  # exact for an additive model
Outputs = namedtuple("Outputs", "features logits")


@pytest.fixture(scope="module")
def expected():
    result = quick(RedDetector(), prior=None)
    # The red cell takes the logit from −2 to 2, and no other cell matters.
    assert float(result.weights[5]) == pytest.approx(np.tanh(1), rel=0.02)
    assert result.weights.abs().sum() < 1.1 * result.weights[5]
    return result.weights


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.net, self.function = RedDetector(), function

    def forward(self, x, *args, **kwargs):
        return self.function(self.net, x, *args, **kwargs)


def through(after):
    return Wrapped(lambda net, x: after(net(x)))


def margin(logits):
    return logits[:, 1:] - logits[:, :1]


def numpy_model(x):
    red = np.maximum(x.astype(np.float64).transpose(0, 2, 3, 1) @ [1, -1, -1] - 0.5, 0)
    return np.stack([np.zeros(len(x)), 128 * red.mean((1, 2)) - 2], 1)


def calling(net):
    return lambda x: net(x)


def locked():
    net = RedDetector()
    net.lock = threading.Lock()
    return net


def made_in_inference_mode():
    with torch.inference_mode():
        return RedDetector()


def weight_normed():
    net = RedDetector()
    net.fc.weight.data += 1e-6
    nn.utils.weight_norm(net.fc)
    return net


def scaled(net, x, gain, *, shift):
    return net(x) * gain[:, :1] + shift


class Ensemble(nn.Module):
    def __init__(self):
        super().__init__()
        self.members = [RedDetector().train()]

    def forward(self, x):
        return self.members[0].to(x.device)(x)


def reading_its_hook(closure):
    class Tapped(RedDetector):
        def keep(self, _, __, output):
            self.kept["logits"] = output

        def forward(self, x):
            super().forward(x)
            return self.kept["logits"]

    net = Tapped()
    net.kept = {}
    net.fc.register_forward_hook((lambda *given: net.keep(*given)) if closure else net.keep)
    return net


def looking_up(models):
    return lambda x: models["red"](x)


MODELS = {
    "training net in a dict": lambda: looking_up({"red": RedDetector().train()}),
    "training net in a plain list": Ensemble,
    "reads its own hook": lambda: reading_its_hook(closure=False),
    "reads a closure's hook": lambda: reading_its_hook(closure=True),
    "compiled": lambda: torch.compile(RedDetector(), backend="eager"),
    "compiled part": lambda: nn.Sequential(torch.compile(RedDetector(), backend="eager")),
    "data parallel": lambda: nn.DataParallel(RedDetector()),
    "scripted": lambda: torch.jit.script(RedDetector()),
    "float16": lambda: RedDetector().half(),
    "bfloat16": lambda: RedDetector().bfloat16(),
    "float64": lambda: RedDetector().double(),
    "frozen": lambda: RedDetector().requires_grad_(False),
    "training": lambda: RedDetector().train(),
    "function of a training net": lambda: calling(RedDetector().train()),
    "bound method": lambda: RedDetector().train().forward,
    "uncopyable": locked,
    "inference tensors": made_in_inference_mode,
    "weight norm": weight_normed,
    "control flow": lambda: Wrapped(lambda net, x: net(x) if x.sum() > -1 else None),
    "writes to its input": lambda: Wrapped(lambda net, x: net(x.mul_(2) / 2)),
    "needs contiguous": lambda: Wrapped(lambda net, x: net(x.view(len(x), -1).view(x.shape))),
    "no_grad inside": lambda: Wrapped(torch.no_grad()(lambda net, x: net(x))),
    "numpy": lambda: numpy_model,
    "tensor to numpy": lambda: lambda x: numpy_model(x.numpy()),
    "lists": lambda: lambda x: numpy_model(x).tolist(),
    "tuple": lambda: through(lambda y: (y, y.repeat(1, 9))),
    "features first": lambda: through(lambda y: (y.repeat(1, 9), y)),
    "named tuple": lambda: through(lambda y: Outputs(-y, y)),
    "dict": lambda: through(lambda y: {"loss": y.sum(), "embedding": -y, "logits": y}),
    ".logits": lambda: through(lambda y: SimpleNamespace(logits=y)),
    "output key": lambda: bl.Classifier(through(lambda y: {"a": -y, "b": y}), output_key="b"),
    "1x1 map": lambda: through(lambda y: y[..., None, None]),
    "squeezed": lambda: through(lambda y: margin(y).squeeze()),
    "softmax": lambda: through(lambda y: y.softmax(1)),
    "log softmax": lambda: through(lambda y: y.log_softmax(1)),
    "masked class": lambda: through(lambda y: nn.functional.pad(y, (0, 1), value=-torch.inf)),
    "one logit": lambda: through(margin),
    "one probability": lambda: through(lambda y: margin(y).sigmoid()),
    "multi-label": lambda: bl.Classifier(
        through(lambda y: torch.cat([margin(y) - 1, margin(y)], 1)), task="multilabel"
    ),
    "multi-label probabilities": lambda: bl.Classifier(
        through(lambda y: torch.cat([margin(y) - 1, margin(y)], 1).sigmoid()), task="multilabel"
    ),
    "extra arguments": lambda: bl.Classifier(
        Wrapped(scaled), forward_args=[torch.ones(1, 4)], forward_kwargs={"shift": 3.0}
    ),
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", MODELS)
def test_every_kind_of_model_gives_the_planted_answer(kind, expected, device):
    model = MODELS[kind]()
    is_module = isinstance(getattr(model, "net", model), nn.Module)
    if kind in ("uncopyable", "reads a closure's hook"):
        model.to(device)
    if kind == "scripted" and type(torch.empty(0, device=device)) is not torch.Tensor:
        pytest.skip("an emulated device's tensors cannot be moved into TorchScript")
    result = quick(model, device=device if is_module else None)
    assert result.target == 1
    torch.testing.assert_close(result.weights, expected, atol=0.02, rtol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("batch", ["dynamic", "fixed"])
def test_onnx_session(batch, expected, tmp_path):
    axes = {"x": {0: "n"}} if batch == "dynamic" else None
    path, example = tmp_path / "red.onnx", (torch.zeros(3, 3, 32, 32),)
    torch.onnx.export(
        RedDetector(), example, path, input_names=["x"], dynamic_axes=axes, dynamo=False
    )
    result = quick(onnxruntime.InferenceSession(path))
    torch.testing.assert_close(result.weights, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_changes_nothing(mode):
    with mode():
        inside = quick(RedDetector(), tensor(picture()), prior=["gradcam", "integrated_gradients"])
    outside = quick(RedDetector(), prior=["gradcam", "integrated_gradients"])
    assert inside.weights.equal(outside.weights)


def test_binary_classes_mirror_each_other(expected):
    model = bl.Classifier(through(margin), task="binary", labels=["plain", "red"])
    result = quick(model, prior=None, explain={"target": "plain"})
    torch.testing.assert_close(result.weights, -expected, atol=0.01, rtol=0)


def test_regression_explains_the_value():
    result = quick(bl.Classifier(through(lambda y: 100 * margin(y)), task="regression"))
    assert result.settings.output == "value" and result.prediction == pytest.approx(200, rel=1e-3)
    torch.testing.assert_close(result.weights, 400 * torch.eye(16).double()[5], atol=1, rtol=0)


def test_a_confident_model_keeps_its_log_odds():
    result = quick(through(lambda y: 100 * y), output="log_odds")
    assert float(result.weights[5]) == pytest.approx(400, rel=0.01)


def nan_when_hidden(net, x):
    return net(x) / (x[:, 0, :, :8].sum((1, 2))[:, None] > 0)


@pytest.mark.parametrize(
    ("model", "target", "message"),
    [
        (through(lambda y: y * torch.nan), None, "NaN"),
        (Wrapped(nan_when_hidden), None, "NaN"),
        (through(lambda y: y.sigmoid()), None, "ambiguous whether they are logits"),
        (through(margin), 0, "target=0 is ambiguous"),
        (through(lambda y: {"a": y, "b": -y}), None, "output_key"),
        (Wrapped(lambda net, x: net.conv(x)[..., ::2, ::2]), None, "one row of scores for each"),
        (bl.Classifier(RedDetector(), returns="probabilities"), None, "returns='logits'"),
        (bl.Classifier(RedDetector(), labels=["a", "b", "c"]), None, "3 labels"),
        (bl.Classifier(RedDetector(), task="regression"), None, "2 outputs"),
    ],
)
def test_unreadable_outputs_are_named(model, target, message):
    with pytest.raises(ValueError, match=message):
        quick(model, explain={"target": target, "n_samples": 256})


def test_targets_by_name():
    names = ["tabby, tabby cat", "Egyptian cat", "crane", "crane", "7"]
    found = [find_target(t, names) for t in ("tabby cat", "egyptian_cat", "7", np.int64(2))]
    assert found == [0, 1, 4, 2] and find_target("1", names[:4]) == 1
    with pytest.raises(ValueError, match="Unknown class '3'"):
        find_target("3", ["0", "1", "10", "2"])
    assert find_target("Cardigan", ["cardigan", "Cardigan, Cardigan Welsh corgi"]) == 1
    with pytest.raises(ValueError, match=r"Several classes .* \(2\).* \(3\)"):
        find_target("crane", names)
    with pytest.raises(ValueError, match=r"Did you mean 'tabby' \(0\), 'Egyptian cat' \(1\)"):
        find_target("cat", names)


def test_a_random_model_gives_the_same_answer_twice():
    explainer = bl.BayLime(through(lambda y: nn.functional.dropout(y, 0.1)))
    first, second = (explainer.explain(tensor(picture()), n_samples=32) for _ in range(2))
    assert first.weights.equal(second.weights)


def test_extending_refuses_other_forward_arguments():
    def explainer(shift):
        extras = {"forward_args": [torch.ones(1, 4)], "forward_kwargs": {"shift": shift}}
        return bl.BayLime(bl.Classifier(Wrapped(scaled), **extras))

    result = explainer(1.0).explain(picture(), n_samples=16)
    assert explainer(1.0).extend(result, picture(), 0).weights.equal(result.weights)
    with pytest.raises(ValueError, match="extra arguments differ"):
        explainer(2.0).extend(result, picture(), 16)


def snapshot(net):
    return (
        {key: (value.tolist(), value.device) for key, value in net.state_dict().items()},
        [(p.requires_grad, None if p.grad is None else p.grad.tolist()) for p in net.parameters()],
        [
            (m.training, [*m._forward_hooks], [*m._forward_pre_hooks], [*m._backward_hooks])
            for m in net.modules()
        ],
        torch.get_rng_state().tolist(),
        (torch.is_grad_enabled(), torch.backends.cudnn.deterministic, torch.get_num_threads()),
    )


@pytest.mark.parametrize("copyable", [True, False])
@pytest.mark.parametrize("failing_call", [None, 1, 2, 3, 5])
def test_model_and_torch_are_left_as_found(copyable, failing_call, device):
    net = nn.Sequential(RedDetector() if copyable else locked(), nn.Dropout()).train()
    home = "cpu" if copyable else device
    net.to(home)[0].act.eval()
    net(tensor(picture())[None].to(home)).sum().backward()
    calls = []

    def interrupt(*_):
        calls.append(torch.rand(1))
        if len(calls) == failing_call:
            raise KeyboardInterrupt

    net[0].fc.register_forward_hook(interrupt)
    before = copy.deepcopy(snapshot(net))
    if failing_call is None:
        assert quick(net, device=device).top(1)[0].segment == 5
    else:
        with pytest.raises(KeyboardInterrupt):
            quick(net, device=device, batch_size=8)
    assert snapshot(net) == before
