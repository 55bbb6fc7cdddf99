"""The user's model is left as found, and a change to it is never missed."""

import copy
import pickle
import threading
from types import SimpleNamespace

import onnxruntime
import pytest
import torch
from torch import nn
from toys import RedDetector, cells, picture, quick, tensor

import baylime_torch as bl

IMAGE = tensor(picture())


class Configured(RedDetector):
    def __init__(self):
        super().__init__()
        self.config = SimpleNamespace(head={"gains": [1.0]})

    def forward(self, x):
        return super().forward(x) * self.config.head["gains"][0]


def test_an_edit_of_a_nested_setting_is_seen(device):
    net = Configured()
    explainer = bl.BayLime(net, fill="black", device=device, output="log_odds")
    before = explainer.explain(IMAGE, segments=cells(), n_samples=64)
    net.config.head["gains"][0] = 1.001  # too little for the check of the copy to notice
    after = explainer.explain(IMAGE, segments=cells(), n_samples=64)
    torch.testing.assert_close(after.samples.scores, 1.001 * before.samples.scores)
    net.config.head["gains"][0] = 1.1
    with pytest.raises(ValueError, match="answers the explanation's own masks otherwise"):
        explainer.extend(after, IMAGE, 16)


@pytest.mark.filterwarnings("ignore")
def test_extending_refuses_another_onnx_model(tmp_path):
    def explainer(gain):
        net, path = RedDetector(), tmp_path / f"{gain}.onnx"
        net.fc.weight.data *= gain
        torch.onnx.export(net, (IMAGE[None],), path, dynamo=False)
        return bl.BayLime(onnxruntime.InferenceSession(path))

    result = explainer(1).explain(IMAGE, n_samples=16)
    assert explainer(1).extend(result, IMAGE, 16).settings.n_samples == 32
    with pytest.raises(ValueError, match="otherwise"):
        explainer(1.2).extend(result, IMAGE, 16)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrapped", [False, True])
def test_observers_and_counters_do_not_remember(wrapped):
    net = nn.Sequential(torch.ao.quantization.MinMaxObserver(), RedDetector()).eval()
    net.register_buffer("seen", torch.zeros(()))
    net.register_forward_pre_hook(lambda module, x: x[0] + 0 * module.seen.add_(1))
    before = copy.deepcopy(net.state_dict())
    assert quick((lambda x: net(x)) if wrapped else net).top(1)[0].segment == 5
    torch.testing.assert_close(net.state_dict(), before)


def test_two_threads_share_a_network_in_training_mode():
    net, results = RedDetector().train(), []
    before = copy.deepcopy(net.state_dict())

    def work():
        results.extend(quick(lambda x: net(x), batch_size=4).weights for _ in range(4))

    threads = [threading.Thread(target=work) for _ in range(2)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    torch.testing.assert_close(net.state_dict(), before)
    assert net.training and len(results) == 8 and all(w.equal(results[0]) for w in results)


def test_an_overridden_train_is_obeyed_and_undone():
    class Merging(RedDetector):
        merged = True

        def train(self, mode=True):
            if self.merged == mode:
                self.fc.bias.data[1] += -3 if mode else 3
                self.merged = not mode
            return super().train(mode)

    net = Merging()
    expected = net(IMAGE[None]).softmax(1)[0, 1].item()
    before = copy.deepcopy(net.train().state_dict())
    assert quick(net).prediction == pytest.approx(expected)
    torch.testing.assert_close(net.state_dict(), before, atol=0, rtol=0)
    assert net.training and not net.merged


def test_batch_statistics_do_not_leak_between_masks(device):
    net = RedDetector()
    net.norm = nn.BatchNorm2d(2, track_running_stats=False)
    net.fc.weight.data /= 8
    explainer = bl.BayLime(net.eval(), fill="black", device=device)
    explainer.explain(torch.zeros_like(IMAGE), n_samples=4, target=1)  # which cannot tell
    result = explainer.explain(IMAGE, segments=cells(), n_samples=16, target=1)
    alone = [net(IMAGE[None] * mask[cells()])[0].diff() for mask in result.samples.masks]
    torch.testing.assert_close(result.samples.scores.float(), torch.cat(alone), atol=1e-3, rtol=0)
    assert "one at a time" in str(result)


@pytest.mark.parametrize("fill", ["haze", "black", "mean"])
@pytest.mark.parametrize(
    "scale", [lambda x: x / x.max(), lambda x: x - x.min(), lambda x: x / (3 * x.std() + 0.1)]
)
def test_a_function_that_scales_by_its_whole_batch(scale, fill):
    net, image = RedDetector(), 0.1 + 0.8 * IMAGE
    net.conv.bias.data[0] = 0.1
    results = [quick(lambda x: net(scale(x)), image, fill=fill, batch_size=n) for n in (None, 1)]
    torch.testing.assert_close(results[0].samples.scores, results[1].samples.scores)


def test_a_random_model_is_named_as_such():
    net = RedDetector()
    assert "at random" in str(quick(lambda x: net(x) + torch.randn(len(x), 2)))
    assert "at random" not in str(quick(net))


def test_a_model_that_takes_only_small_batches_is_pointed_to_batch_size():
    net = RedDetector()
    with pytest.raises(RuntimeError, match="give batch_size"):
        quick(lambda x: net(x.view(1, 3, 32, 32)).expand(len(x), 2))


def test_a_function_around_a_network_keeps_gradcam_or_says_why_not():
    net = RedDetector()
    assert quick(lambda x: net(x)).prior.values.equal(quick(net).prior.values)
    result = quick(lambda x: net(x).detach())
    assert result.prior is None and "No prior was used" in str(result)


def test_a_used_explainer_can_be_pickled():
    explainer = bl.BayLime(RedDetector(), kernel_width=0.5)
    first = explainer.explain(IMAGE, n_samples=32)
    again = pickle.loads(pickle.dumps(explainer)).explain(IMAGE, n_samples=32)
    assert again.weights.equal(first.weights)
