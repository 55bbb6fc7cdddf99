"""Arrays, preprocessing, segments and fills."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from skimage import data, measure
from torch import nn
from torchvision import transforms as T
from toys import (
    RedDetector,
    cells,
    noise,
    picture,
    quick,
    red_classifier,
    seeded,
    small_classifier,
    tensor,
)

import baylime_torch as bl
from baylime_torch.games.game import masking

NORMALISE = T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
PIXELS = data.chelsea()[:48, 150:214]
CROPPING = bl.Classifier(
    RedDetector(), preprocess=T.Compose([T.CenterCrop(32), T.ToTensor(), NORMALISE])
)
FORMS = {
    "PIL": Image.fromarray(PIXELS),
    "HWC": PIXELS,
    "CHW": PIXELS.transpose(2, 0, 1),
    "tensor": torch.from_numpy(PIXELS.copy()).permute(2, 0, 1),
    "HWC tensor": torch.from_numpy(PIXELS / 255),
    "0 to 1": PIXELS / 255,
    "batch of one": (PIXELS / 255).transpose(2, 0, 1)[None],
    "RGBA": np.dstack([PIXELS, np.full(PIXELS.shape[:2], 255, np.uint8)]),
    "int64": PIXELS.astype(int),
    "reversed view": PIXELS[..., ::-1].copy()[..., ::-1],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_an_image_gives_the_same_input_and_photo(form):
    cropped = bl.BayLime(CROPPING).prepare(FORMS[form])
    assert cropped.input.equal(CROPPING.preprocess(FORMS["PIL"]))
    assert (cropped.photo.numpy() == PIXELS[8:40, 16:48]).all()
    plain = bl.BayLime(red_classifier()).prepare(FORMS[form])
    torch.testing.assert_close(plain.input.float(), tensor(PIXELS))


def test_floats_in_other_ranges_are_never_misread():
    explainer = bl.BayLime(CROPPING)
    right = explainer.prepare(PIXELS)
    assert explainer.prepare(PIXELS.astype(float)).input.equal(right.input)
    for image in (PIXELS * 0.999, right.input):
        with pytest.raises(ValueError, match="preprocessed=True"):
            explainer.prepare(image)
    assert explainer.prepare(right.input, preprocessed=True).photo.equal(right.photo)
    with pytest.raises(ValueError, match="0-255"):
        bl.BayLime(red_classifier()).prepare(PIXELS.astype(float))


@pytest.mark.parametrize(
    "normalise", [NORMALISE, lambda x: x, lambda x: 2 * x - 1, lambda x: 255 * x]
)
def test_a_bare_models_plot_shows_the_photo(normalise):
    assert (bl.BayLime(RedDetector()).prepare(normalise(tensor(PIXELS))).photo == PIXELS).all()


@pytest.mark.parametrize(
    "preprocess",
    [NORMALISE, lambda image: tensor(image).flip(0) * 255 - 110],
    ids=["tensor", "BGR"],
)
def test_the_photo_is_recovered_through_any_affine_preprocess(preprocess):
    image = bl.BayLime(bl.Classifier(RedDetector(), preprocess=preprocess)).prepare(PIXELS)
    assert (image.photo == PIXELS).all()
    assert not image.colours.photo(image.with_fill("black").fill).any()


@pytest.mark.parametrize(
    ("model", "image", "message"),
    [
        (RedDetector(), "dog.jpg", "Classifier"),
        (RedDetector(), PIXELS, "float tensor"),
        (RedDetector(), torch.zeros(2, 3, 8, 8), "a batch"),
        (RedDetector(), torch.full((3, 8, 8), torch.nan), "NaN"),
        (RedDetector(), torch.zeros(1, 1, 1).expand(3, 5000, 5000), "limit"),
        (lambda x: x, np.zeros((3, 9, 3)), "first or last"),
        (
            bl.Classifier(RedDetector(), preprocess=T.Compose([T.RandomRotation(9), T.ToTensor()])),
            PIXELS,
            "preprocess is random",
        ),
    ],
)
def test_bad_images_are_named(model, image, message):
    with pytest.raises(ValueError, match=message):
        bl.BayLime(model).prepare(image)


@pytest.mark.parametrize("shape", [(13, 16, 16), (1, 8, 16, 16)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_measurements_reach_preprocess_in_their_own_units(shape, dtype):
    raw = (noise(*shape) * 250).to(dtype)
    model = bl.Classifier(
        spot_model(shape[0], len(shape) - 1), preprocess=lambda x: (x - 100.0) / 40
    )
    image = bl.BayLime(model, fill="gray").prepare(raw)
    assert image.input.equal(model.preprocess(raw)) and not image.fill.any()
    assert 100 < image.photo.float().mean() < 155


@pytest.mark.parametrize(
    "steps",
    [[T.ToTensor(), lambda x: x.repeat(3, 1, 1)], [T.ToTensor()], [T.Grayscale(3), T.ToTensor()]],
)
def test_grey_pictures_suit_any_way_of_making_three_channels(steps):
    grey = Image.fromarray(PIXELS[..., 0])
    explainer = bl.BayLime(bl.Classifier(RedDetector(), preprocess=T.Compose(steps)))
    for picture_or_array in (grey, np.array(grey)):
        image = explainer.prepare(picture_or_array)
        assert image.input.shape[0] == 3 and (image.photo == PIXELS[..., :1]).all()


def spot_model(channels, dims):
    """Class 1 needs a bright spot in the last channel."""
    conv = seeded(lambda: getattr(nn, f"Conv{dims}d")(channels, 2, 1))
    conv.weight.data.zero_()[1, -1] = 8
    conv.bias.data = torch.tensor([0.0, -6])
    return nn.Sequential(conv, getattr(nn, f"AdaptiveMaxPool{dims}d")(1), nn.Flatten())


@pytest.mark.parametrize(
    ("channels", "size", "layout"),
    [
        (1, (28, 28), "none"),
        (13, (40, 40), "first"),
        (13, (40, 40), "last"),
        (3, (30, 90), "last"),
        (1, (12, 20, 24), "first"),
        (1, (12, 20, 24), "none"),
        (2, (12, 20, 24), "last"),
    ],
)
def test_grey_multispectral_and_volumes(channels, size, layout, device):
    x, spot = 0.3 * noise(channels, *size), tuple(n // 3 for n in size)
    x[-1][spot] = 1
    image = {"first": x, "last": x.movedim(0, -1), "none": x[0]}[layout].numpy()
    model = bl.Classifier(spot_model(channels, len(size)))
    result = bl.BayLime(model, device=device).explain(image, n_samples=128)
    assert result.heatmap().shape == size and 30 <= len(result.weights) <= 100
    assert result.top(1)[0].segment == result.segments[spot]
    pictures = [axes for axes in result.plot().axes if axes.images]
    assert len(pictures) == (2 if len(size) == 2 else 6)


def test_a_grey_file_feeds_a_one_channel_model(tmp_path):
    Image.fromarray(PIXELS[..., 0]).save(tmp_path / "grey.png")
    model = bl.Classifier(spot_model(1, 2), preprocess=T.ToTensor())
    assert bl.BayLime(model).prepare(tmp_path / "grey.png").input.equal(tensor(PIXELS)[:1])


def test_large_images_go_one_at_a_time():
    x = torch.zeros(3, 2048, 2048)
    x[-1, 1500:1520, 300:320] = 1
    result = quick(spot_model(3, 2), x, prior=None, explain={"segments": 4, "n_samples": 16})
    assert result.settings.batch_size == 1 or result.settings.device != "cpu"
    assert result.top(1)[0].segment == result.segments[1510, 310]


@pytest.mark.parametrize(
    ("spec", "low", "high"),
    [
        (None, 50, 60),
        (150, 125, 150),
        ("grid:49", 49, 49),
        ("quickshift", 25, 100),
        ("felzenszwalb", 25, 100),
        (lambda photo: photo[..., 0] > 128, 2, 2),
    ],
)
def test_segment_counts(spec, low, high):
    photo = data.astronaut()[:448:2, :448:2]
    assert low <= len(bl.BayLime(red_classifier()).prepare(photo, segments=spec).segments) <= high


@pytest.mark.parametrize("labels", [cells() + 1, cells() ** 2 * 1000, cells().numpy() * 1.0])
def test_label_maps_may_start_anywhere_and_have_gaps(labels):
    result = quick(RedDetector(), explain={"segments": labels})
    assert result.weights.equal(quick(RedDetector()).weights)
    assert result.top(1)[0].segment == labels[10, 10]


@pytest.mark.parametrize("segments", [cells(), 6])
def test_pixels_outside_the_region_are_never_touched(segments):
    region, image, batches = cells() < 7, tensor(picture()), []

    def model(x):
        batches.append(x)
        return RedDetector()(x)

    result = quick(model, explain={"region": region, "segments": segments})
    assert (torch.cat(batches)[..., ~region] == image[:, ~region]).all()
    assert (result.segments >= 0).equal(region) and not result.heatmap()[~region].any()
    assert result.top(1)[0].segment == result.segments[10, 10]


def test_fills_match_their_definitions():
    x = NORMALISE(noise(3, 224, 240))
    labels = cells(240)[:224]
    image = bl.BayLime(RedDetector()).prepare(x, segments=labels)
    blur = torch.from_numpy(ndimage.gaussian_filter(x, (0, 10, 10), mode="mirror", truncate=3))
    means = np.array([ndimage.mean(channel, labels, range(16)) for channel in x.numpy()])
    expected = {
        "blur": blur,
        "haze": blur / 2,
        "gray": 0 * x,
        "black": NORMALISE(0 * x),
        "mean": torch.from_numpy(means[:, labels]).float(),
    }
    for name, fill in expected.items():
        torch.testing.assert_close(image.with_fill(name).fill, fill)
    assert (bl.BayLime(red_classifier(), fill="gray").prepare(PIXELS).fill == 0.5).all()


@pytest.mark.parametrize("channels_last", [True, False])
def test_masking_matches_a_plain_loop(channels_last, device):
    image = bl.BayLime(RedDetector(), fill=noise(seed=1)).prepare(noise(), segments=cells())
    masks = noise(5, 16) < 0.5
    expected = image.input.repeat(5, 1, 1, 1)
    for row, segment in (~masks).nonzero():
        expected[row][:, cells() == segment] = image.fill[:, cells() == segment]
    way = SimpleNamespace(device=torch.device(device), dtype=None, channels_last=channels_last)
    batch = masking(image.input, image.fill, image.segments.index, way)(masks.to(device))
    assert batch.cpu().equal(expected)
    assert batch.is_contiguous(memory_format=torch.channels_last) == channels_last


@pytest.mark.parametrize("seed", range(12))
def test_default_segments_are_connected_and_never_over_sixty(seed):
    rng = np.random.default_rng(seed)
    size = (*rng.integers(9, 300, 2), 3)
    photo = [rng.integers(0, 256, size), np.zeros(size), data.astronaut()[: size[0], : size[1]]]
    explainer, photo = bl.BayLime(red_classifier()), photo[seed % 3].astype(np.uint8)
    index = explainer.prepare(photo).segments.index.numpy()
    assert 30 <= index.max() + 1 <= 60 and measure.label(index + 1).max() == index.max() + 1
    islands = np.zeros(size[:2], bool)
    islands[::4, ::4] = True
    found = explainer.prepare(photo, region=islands).segments
    assert len(found) <= 60 and found.areas.all() and ((found.index >= 0).numpy() == islands).all()


def test_a_small_tag_gets_a_segment_of_its_own():
    photo = data.astronaut()[:448:2, :448:2].copy()
    photo[190:212, 30:52] = 255, 255, 0
    index = bl.BayLime(red_classifier()).prepare(photo).segments.index
    on_tag = index == index[200, 40]
    assert on_tag[190:212, 30:52].sum() > 0.9 * on_tag.sum() > 0.7 * 22**2


@pytest.fixture(params=[1, 6, 7])
def large_jpeg(request, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = request.param
    Image.fromarray(data.astronaut()).resize((1003, 701)).save(tmp_path / "a.jpg", exif=exif)
    return tmp_path / "a.jpg"


@pytest.mark.parametrize(
    ("first", "in_part"),
    [
        (T.Resize(36), True),
        (T.Resize((40, 33), T.InterpolationMode.BICUBIC), True),
        (T.Resize(36, T.InterpolationMode.NEAREST), False),
        (T.Resize(100), False),
        (T.CenterCrop(40), False),
        (lambda image: image.resize((36, 36)), False),
    ],
)
def test_large_jpegs_are_decoded_in_part_only_before_a_smooth_resize(large_jpeg, first, in_part):
    transform = T.Compose([first, T.CenterCrop(32), T.ToTensor()])
    x = bl.BayLime(bl.Classifier(RedDetector(), preprocess=transform)).prepare(large_jpeg).input
    error = (x - transform(bl.read_image(large_jpeg))).abs().mean() * 255
    assert 0 < error < 0.6 if in_part else error == 0


def test_a_result_of_a_wholly_decoded_jpeg_is_extended_from_its_path(large_jpeg):
    explainer = bl.BayLime(small_classifier())
    whole = bl.read_image(large_jpeg)
    for image in (whole, large_jpeg):
        longer = explainer.extend(explainer.explain(image, n_samples=8), large_jpeg, 8)
        expected = explainer.explain(image, n_samples=16)
        torch.testing.assert_close(longer.samples.scores, expected.samples.scores)


def test_a_transform_meets_its_constants_on_their_device(device):
    mean = torch.full((3, 1, 1), 0.5, device=device)
    model = bl.Classifier(RedDetector(), preprocess=lambda x: (x - mean) * 4)
    x = bl.BayLime(model).prepare(tensor(PIXELS).to(device)).input
    torch.testing.assert_close(x, (tensor(PIXELS) - 0.5) * 4)
