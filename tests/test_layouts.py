"""A model gets its channels where it has them, or the doubt is refused."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from toys import RedDetector, cells, noise, picture, tensor

import baylime_torch as bl
from baylime_torch.compat import lime_image

X = tensor(picture())
LAST = X.permute(1, 2, 0).numpy()


def explain(model, image):
    return bl.BayLime(model, prior=None).explain(image, segments=cells(), n_samples=64)


def redness(batch):
    red = np.asarray(batch).reshape(len(batch), -1, 3)[..., 0].mean(1)
    return np.stack([red, 1 - red], 1)


@pytest.mark.parametrize("model", [redness, bl.Classifier(redness)])
@pytest.mark.parametrize("image", [LAST, LAST[None], torch.from_numpy(LAST)])
def test_a_function_that_may_take_either_layout_is_refused(model, image):
    with pytest.raises(ValueError, match="channel_axis=-1"):
        explain(model, image)


@pytest.mark.parametrize("image", [LAST, X, picture(), np.array(picture())])
def test_a_declared_function_gets_its_channels_last(image):
    ex = explain(bl.Classifier(redness, channel_axis=-1), image)
    assert ex.prediction == pytest.approx(1 - LAST[..., 0].mean())
    assert ex.weights.argmin() == 5


def test_a_function_around_a_convolution_needs_no_declaration():
    net = RedDetector()
    assert explain(lambda batch: net(batch), LAST).weights.equal(explain(net.forward, X).weights)
    with pytest.raises(ValueError, match="channel_axis=-1"):
        explain(lambda batch: net(batch.permute(0, 3, 1, 2)), LAST)


def test_a_function_that_reshapes_before_its_convolution():
    net = RedDetector()

    def predict(batch):
        return net(batch.reshape(-1, *LAST.shape).permute(0, 3, 1, 2))

    returns_last = bl.Classifier(predict, preprocess=lambda image: np.array(image) / 255)
    for model, image in [
        (predict, LAST),
        (bl.Classifier(predict), LAST),
        (returns_last, picture()),
    ]:
        with pytest.raises(ValueError, match="channel_axis=-1"):
            explain(model, image)
    declared = explain(bl.Classifier(predict, channel_axis=-1), LAST)
    assert declared.prediction == pytest.approx(net(X[None]).softmax(1).max().item())


def test_a_function_that_answers_alike_in_both_layouts_needs_no_declaration():
    def brightness(batch):
        mean = batch.flatten(1).double().mean(1)
        return torch.stack([mean, 1 - mean], 1)

    assert explain(brightness, LAST).prediction == pytest.approx(max(X.mean(), 1 - X.mean()))


class OfBytes(RedDetector):
    def forward(self, batch):
        return super().forward(batch.permute(0, 3, 1, 2).float() / 255)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("darker", [1, 200])
def test_an_onnx_model_of_bytes_takes_bytes(darker, tmp_path):
    pixels = np.array(picture()) // darker
    batch = torch.from_numpy(pixels)[None]
    torch.onnx.export(OfBytes(), (batch,), tmp_path / "a.onnx", dynamo=False)
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    resizing = bl.Classifier(session, preprocess=lambda image: np.array(image.resize((32, 32))))
    expected = OfBytes()(batch).softmax(1).max().item()
    for model in (session, bl.Classifier(session), resizing):
        assert explain(model, pixels).prediction == pytest.approx(expected, abs=1e-5)


class Video(nn.Module):
    """Takes (N, D, C, H, W), and sees the red of the third frame."""

    def __init__(self):
        super().__init__()
        self.red = nn.Conv3d(3, 1, 1, bias=False)
        self.red.weight.data = torch.tensor([1.0, 0, 0]).view(1, 3, 1, 1, 1)

    def forward(self, clips):
        return self.red(clips.transpose(1, 2))[:, :, 2].mean((2, 3))


@pytest.mark.parametrize("batched", [False, True])
def test_a_video_with_its_frames_first(batched):
    clip, frames = noise(5, 3, 8, 8), torch.arange(5).view(5, 1, 1).expand(5, 8, 8)
    given = clip[None] if batched else clip
    with pytest.raises(ValueError, match="channel_axis=1"):
        bl.BayLime(Video()).explain(given)
    model = bl.Classifier(Video(), channel_axis=1, task="regression")
    ex = bl.BayLime(model, fill="black").explain(given, segments=frames, n_samples=32)
    expected = torch.eye(5)[2] * clip[2, 0].mean()
    torch.testing.assert_close(ex.weights.float(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((24, 20, 1), (24, 20)),
        ((24, 20, 4), (24, 20)),
        ((24, 20, 13), (24, 20)),
        ((1, 24, 20), (24, 20)),
        ((3, 24, 20), (24, 20)),
        ((13, 24, 20), (24, 20)),
        ((1, 3, 24, 20), (1, 24, 20)),
        ((1, 6, 24, 20), (6, 24, 20)),
        ((6, 3, 24, 20), (6, 24, 20)),
        ((6, 24, 20, 3), (6, 24, 20)),
    ],
)
def test_the_drop_in_keeps_the_images_layout(shape, size):
    image, batches = noise(*shape).numpy() + 1, []

    def predict(batch):
        batches.append(batch)
        return batch.reshape(len(batch), -1)[:, :1]  # the first pixel's first channel

    found = lime_image.LimeImageExplainer().explain_instance(
        image, predict, hide_color=np.zeros(shape), num_samples=128
    )
    assert found.segments.shape == size and (batches[0][0] == image).all()
    assert all(((batch == image) | (batch == 0)).all() for batch in batches)
    segment, weight = found.local_exp[0][0]
    assert segment == found.segments.flat[0] and weight == pytest.approx(image.flat[0], rel=0.05)
    assert found.get_image_and_mask(0, positive_only=False)[1].flat[0] == 1


def test_the_drop_in_takes_the_channel_axis_from_the_label_map():
    image = noise(40, 32, 32).numpy()
    found = lime_image.LimeImageExplainer().explain_instance(
        image,
        lambda batch: batch[:, 7, :8, 8:16].mean((1, 2))[:, None],
        hide_color=0,
        num_samples=64,
        segmentation_fn=lambda _: cells().numpy(),
    )
    assert found.local_exp[0][0] == (1, pytest.approx(image[7, :8, 8:16].mean(), rel=0.01))


@pytest.mark.parametrize("clip", [noise(5, 3, 8, 8), noise(5, 3, 8, 8).numpy()])
def test_a_videos_transform_gets_its_frames_first(clip):
    model = bl.Classifier(Video(), channel_axis=1, preprocess=lambda frames: frames[1:4, :, 2:])
    image = bl.BayLime(model).prepare(clip)
    assert image.input.equal(torch.as_tensor(clip)[1:4, :, 2:].transpose(0, 1))
    assert image.frame.cut_off == pytest.approx(1 - 3 / 5 * 6 / 8)
