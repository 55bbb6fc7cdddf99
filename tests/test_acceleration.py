"""The tuned private copy: exact folding, stepping back, following changes, and memory."""

import copy

import pytest
import timm
import torch
from torch import nn
from toys import RedDetector, cells, noise, picture, quick, seeded, tensor

import baylime_torch as bl
from baylime_torch.base import devices
from baylime_torch.models import runner
from baylime_torch.models.fold import fold_batch_norms


class Flow(nn.Module):
    def __init__(self, flow):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3)
        self.block = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))
        self.flow = flow

    def forward(self, x):
        return self.block(self.flow(self, x))


def with_hook():
    net = Flow(lambda m, x: m.norm(m.conv(x)))
    net.conv.register_forward_hook(lambda _, __, output: output.relu())
    return net


def norms(net):
    return sum(isinstance(m, nn.BatchNorm2d) for m in net.modules())


@pytest.mark.parametrize(
    ("build", "left"),
    [
        (lambda: Flow(lambda m, x: m.norm(m.conv(x))), 0),
        (lambda: Flow(lambda m, x: m.norm(m.conv(x).relu())), 1),
        (lambda: Flow(lambda m, x: m.norm(y := m.conv(x)) + y), 1),
        (lambda: Flow(lambda m, x: m.norm(m.conv(x)) + m.conv(-x)), 1),
        (lambda: Flow(lambda m, x: m.norm(m.conv(x)) + m.norm(x)), 1),
        (lambda: Flow(lambda m, x: m.norm(m.conv(x)) * m.conv.weight.sum()), 1),
        (lambda: Flow(lambda m, x: m.norm(m.conv(x)) if x.sum() > 0 else m.conv(x)), 2),
        (with_hook, 1),
        (lambda: timm.create_model("test_resnet"), 0),
        (lambda: timm.create_model("test_efficientnet"), 0),
    ],
)
def test_batch_norm_is_folded_where_that_is_exact(build, left):
    net = seeded(build)
    for seed, module in enumerate(net.modules()):
        if isinstance(module, nn.BatchNorm2d):
            stats = 0.5 + noise(3, module.num_features, seed=seed)
            module.running_mean, module.running_var, module.weight.data = stats
    folded = copy.deepcopy(net)
    x = noise(2, 3, 32, 32)
    fold_batch_norms(folded, lambda: folded(x))
    assert norms(folded) == left
    torch.testing.assert_close(folded(x), net(x), atol=1e-4, rtol=1e-4)


@pytest.fixture
def half_everywhere(monkeypatch):
    monkeypatch.setattr(runner, "_SMALL_MODEL", 0)
    monkeypatch.setattr(devices, "cpu_has_bfloat16", lambda: True)


def test_half_precision_is_used_where_it_agrees(half_everywhere, device):
    half, full = (quick(RedDetector(), device=device, precision=p) for p in ("auto", "float32"))
    assert half.settings.precision == {"cpu": "bfloat16", "cuda": "float16"}[device]
    assert half.settings.tuned and full.settings.precision == "float32"
    assert (half.weights - full.weights).norm() < 0.01 * full.weights.norm()


def test_bfloat16_needs_the_hardware(half_everywhere, monkeypatch):
    monkeypatch.setattr(devices, "cpu_has_bfloat16", lambda: False)
    assert quick(RedDetector(), device="cpu").settings.precision == "float32"


@pytest.mark.parametrize("offset", [1e4, 1e5])
def test_half_precision_gives_way_where_it_disagrees(half_everywhere, offset, device):
    net = RedDetector()
    net.fc.bias.data += offset
    result = quick(net, device=device)
    assert result.settings.precision == "float32"
    torch.testing.assert_close(result.weights, quick(RedDetector()).weights, atol=0.01, rtol=0)


def test_an_overflow_on_a_later_mask_steps_back(half_everywhere):
    net, seen = RedDetector(), []

    def overflow(_, __, output):
        seen.append(output.dtype)
        late = output.dtype == torch.bfloat16 and seen.count(torch.bfloat16) > 3
        return output * torch.nan if late else output

    net.fc.register_forward_hook(overflow)
    result = quick(net, batch_size=8, device="cpu")
    assert result.settings.precision == "float32" and result.top(1)[0].segment == 5


CHANGES = {
    "write through .data": lambda net: net.fc.weight.data.mul_(1.001),
    "negation": lambda net: net.fc.weight.data.neg_(),
    "swapped rows": lambda net: net.fc.weight.data.copy_(net.fc.weight.data.flip(0)),
    "buffer": lambda net: net.norm.running_var.add_(0.001),
    "attribute": lambda net: setattr(net.norm, "eps", 0.001),
    "module": lambda net: setattr(net, "act", nn.LeakyReLU(1e-5)),
    "hook": lambda net: net.fc.register_forward_hook(lambda _, __, y: y * 1.001),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_next_explanation_follows_a_changed_model(change, device):
    net, image = RedDetector(), tensor(picture())
    explainer = bl.BayLime(net, fill="black", device=device)
    arguments = {"target": 1, "segments": cells(), "n_samples": 64}
    before = explainer.explain(image, **arguments)
    CHANGES[change](net)
    after = explainer.explain(image, **arguments)
    assert not after.weights.equal(before.weights)
    assert after.weights.equal(quick(net, device=device, explain=arguments).weights)


def test_digest_depends_on_content_alone(device):
    net = seeded(lambda: timm.create_model("test_resnet"))
    moved = copy.deepcopy(net).to(device, memory_format=torch.channels_last)
    assert bl.BayLime(moved).weights_digest() == bl.BayLime(net).weights_digest()


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
    ],
)
def test_batch_is_halved_when_memory_runs_out(error, device):
    net = RedDetector()

    def limit(_, inputs):
        if len(inputs[0]) > 3:
            raise error

    net.register_forward_pre_hook(limit)
    result = quick(net, device=device, batch_size=16)
    assert result.settings.batch_size == 2
    torch.testing.assert_close(result.weights, quick(RedDetector(), device=device).weights)


def test_compiling_gives_the_same_answer_from_one_batch_shape(monkeypatch, device):
    graphs, compile = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda net, **kw: compile(net, backend=backend, **kw))
    torch.compiler.reset()
    result = quick(RedDetector(), compile=True, batch_size=24, device=device)
    assert result.settings.compiled and len(graphs) == 1
    torch.testing.assert_close(result.weights, quick(RedDetector(), device=device).weights)


def test_a_failed_compile_is_reported_and_not_retried(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda net, **_: lambda x: 1 / 0)
    explainer = bl.BayLime(RedDetector(), compile=True)
    with pytest.warns(UserWarning, match="without torch.compile") as caught:
        results = [explainer.explain(tensor(picture()), n_samples=8) for _ in range(2)]
    assert len(caught) == 1 and not any(result.settings.compiled for result in results)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_memory_does_not_grow_with_the_samples():
    peaks = []
    for count in (1000, 10_000):
        torch.cuda.reset_peak_memory_stats()
        quick(RedDetector(), device="cuda", batch_size=500, explain={"n_samples": count})
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] < 1.2 * peaks[0]
