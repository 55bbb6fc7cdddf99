"""Where and how a model runs: the device that is asked for, true float32, compiling, copies."""

import copy
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from torch import nn
from toys import RedDetector, cells, picture, quick, seeded, tensor

import baylime_torch as bl
from baylime_torch import metrics
from baylime_torch.base import devices
from baylime_torch.models import runner

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def watched(net):
    """Return a list that gets the device, dtype and size of each batch, in copies too."""
    seen = []
    net.register_forward_pre_hook(
        lambda _, x: seen.append((x[0].device.type, x[0].dtype, len(x[0])))
    )
    return seen


class Unregistered(RedDetector):
    def __init__(self):
        super().__init__()
        self.gains = {"out": torch.ones(2)}

    def forward(self, x):
        return super().forward(x) * self.gains["out"]


class MakesATensor(RedDetector):
    def forward(self, x):
        return super().forward(x) * torch.ones(2, device="cpu")


class Locked(RedDetector):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


@cuda
@pytest.mark.parametrize("kind", [RedDetector, Unregistered])
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_a_warm_cuda_explanation_has_its_prior_and_no_image_on_the_cpu(kind, home):
    net = kind().to(home)
    if kind is Unregistered:
        net.gains["out"] = net.gains["out"].to(home)
    seen, explainer = watched(net), bl.BayLime(net, fill="black", device="cuda")
    explainer.explain(tensor(picture(3)), n_samples=8)
    seen.clear()
    result = explainer.explain(tensor(picture()), segments=cells(), n_samples=64)
    assert {device for device, *_ in seen} == {"cuda"} and result.settings.device == "cuda:0"
    assert result.settings.tuned and list(result.trust) == ["gradcam"] and not result.settings.notes
    assert net.fc.weight.device.type == home
    expected = quick(RedDetector(), device="cpu").weights
    torch.testing.assert_close(result.weights, expected, atol=1e-3, rtol=0)


@cuda
@pytest.mark.parametrize(("kind", "cause"), [(MakesATensor, "same device"), (Locked, "copied")])
def test_cuda_is_used_if_asked_for_and_otherwise_given_up_with_a_reason(kind, cause):
    with pytest.raises(ValueError, match=f"cannot run on cuda.*{cause}"):
        quick(kind(), device="cuda")
    result = quick(kind())
    assert result.settings.device == "cpu" and cause in " ".join(result.settings.notes)
    assert cause in str(result)


@cuda
def test_cuda_refuses_a_function_whose_network_is_on_the_cpu():
    net = RedDetector()
    with pytest.raises(ValueError, match="Move the network"):
        quick(lambda x: net(x), device="cuda")


@cuda
def test_running_out_of_cuda_memory_while_copying_is_not_remembered(monkeypatch):
    explainer, real = bl.BayLime(RedDetector(), device="cuda"), runner.private_copy

    def full(net, device=None, dtype=None):
        if device is not None:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(net)

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(runner, "private_copy", full)
        explainer.explain(tensor(picture()), n_samples=8)
    assert explainer.explain(tensor(picture()), n_samples=8).settings.device == "cuda:0"


def test_running_out_of_memory_in_gradcam_never_drops_the_prior(device):
    net, full = RedDetector(), [True]

    def limit(*_):
        if full and torch.is_grad_enabled():
            raise torch.OutOfMemoryError("CUDA out of memory")

    net.register_forward_pre_hook(limit)
    explainer = bl.BayLime(net, device=device)
    with pytest.raises(torch.OutOfMemoryError):
        explainer.explain(tensor(picture()), n_samples=8)
    full.clear()
    assert list(explainer.explain(tensor(picture()), n_samples=8).trust) == ["gradcam"]


@pytest.mark.parametrize("prior", ["auto", "integrated_gradients"])
def test_gradients_are_taken_on_the_device(prior, device):
    net, places = RedDetector(), []

    def watch(_, __, output):
        if output.requires_grad:
            output.register_hook(lambda gradient: places.append(gradient.device.type))

    net.fc.register_forward_hook(watch)
    result = quick(net, prior=prior, device=device)
    assert set(places) == {device} and int(result.prior.values[0].argmax()) == 5


def switches():
    backends = torch.backends
    newer = backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul
    older = backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()
    return *older, *(switch.fp32_precision for switch in newer)


@pytest.mark.parametrize("matmul", ["highest", "high", "medium"])
def test_float32_is_never_tf32_and_the_switches_are_left_as_found(matmul, device):
    net, seen = RedDetector(), set()
    net.register_forward_pre_hook(lambda *_: seen.add(switches()))
    with devices.true_float32():  # puts back what this test sets
        torch.backends.cudnn.allow_tf32 = True
        torch.set_float32_matmul_precision(matmul)
        before = switches()
        quick(net, precision="float32", device=device)
        assert switches() == before
    assert seen == {(False, "highest", "ieee", "ieee", "ieee")}


@pytest.fixture
def quick_compile(monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda net, **kw: compile(net, backend="eager", **kw))


def test_compiled_runs_are_not_padded(quick_compile, device):
    eager, compiled = (quick(RedDetector(), compile=c, device=device) for c in (False, True))
    assert compiled.settings.compiled and compiled.model_calls == eager.model_calls == 64 + 8
    assert compiled.settings.batch_size == 64


def test_compiled_is_false_once_dynamo_gives_up(quick_compile):
    with torch.compiler.set_stance("force_eager"), pytest.warns(UserWarning, match="gave up"):
        result = quick(RedDetector(), compile=True)
    assert not result.settings.compiled and "Dynamo gave up" in str(result)


def test_another_default_device_changes_nothing(device):
    net, image, labels = RedDetector(), tensor(picture()), cells()
    expected = quick(net, device=device)
    torch.set_default_device("meta" if device == "cpu" else device)
    try:
        explainer = bl.BayLime(net, fill="black", device=device)
        result = explainer.explain(image, segments=labels, n_samples=64)
        text, again, heat = str(result), result.refit(None), result.heatmap()
        low, _ = result.interval()
    finally:
        torch.set_default_device(None)
    assert result.weights.equal(expected.weights) and text == str(expected)
    assert again.weights.is_cpu and heat.is_cpu and low.is_cpu


@cuda
def test_a_preprocess_that_holds_cuda_constants():
    scale = torch.full((3, 1, 1), 255.0, device="cuda")

    def preprocess(image):
        return torch.tensor(np.array(image)).permute(2, 0, 1).to("cuda") / scale

    result = quick(bl.Classifier(RedDetector(), preprocess=preprocess), picture())
    torch.testing.assert_close(result.weights, quick(RedDetector()).weights)


def test_a_function_around_a_float16_network(device):
    net = RedDetector().to(device).half()
    result = quick(lambda x: net(x))
    assert result.settings.precision == "float16" and result.settings.device.startswith(device)
    torch.testing.assert_close(result.weights, quick(RedDetector()).weights, atol=0.01, rtol=0)


@cuda
def test_an_onnx_session_on_cuda_gets_large_batches():
    net, sizes = RedDetector(), []

    class Session:
        def get_inputs(self):
            return [SimpleNamespace(name="x", shape=["n", 3, 224, 224], type="tensor(float)")]

        def get_outputs(self):
            return [SimpleNamespace(name="y")]

        def get_providers(self):
            return ["CUDAExecutionProvider"]

        def get_provider_options(self):
            return {}

        def run(self, _, inputs):
            sizes.append(len(inputs["x"]))
            return [net(torch.from_numpy(inputs["x"])).numpy()]

    result = quick(Session(), tensor(picture(size=224)), explain={"segments": cells(224)})
    assert max(sizes) > 60 and result.settings.device == "cuda:0"


def test_mps_is_a_device_without_float64(monkeypatch):
    monkeypatch.setattr(torch.mps, "device_count", lambda: 0)
    with pytest.raises(ValueError, match="0 MPS devices"):
        bl.BayLime(RedDetector(), device="mps")
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    assert devices.widest_float(bl.BayLime(RedDetector(), device="mps").runs_on) == torch.float32


def test_a_metric_copies_a_raw_model_once(monkeypatch, device):
    net, made, deepcopy = RedDetector().to(device), [], copy.deepcopy
    monkeypatch.setattr(copy, "deepcopy", lambda *given: made.append(1) or deepcopy(*given))
    image = tensor(picture())
    first = metrics.deletion(net, image, image[0], segments=cells())
    count = len(made)
    second = metrics.deletion(net, image, image[0], segments=cells())
    assert count == len(made) > 0 and first.values.equal(second.values)


def test_folding_patches_nothing_that_other_threads_use():
    net, calls = seeded(lambda: timm.create_model("test_resnet", num_classes=3)), set()
    net.fc.register_forward_hook(lambda *_: calls.add(nn.Module.__call__))
    assert quick(
        bl.Classifier(net, returns="logits"), explain={"preprocessed": True}
    ).settings.tuned
    assert calls == {nn.Module.__call__}
