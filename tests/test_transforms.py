"""A `preprocess` gets what the user's own code would give it."""

import pickle
import random

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data
from torch import nn
from torchvision import transforms as T
from torchvision.transforms import v2
from toys import RedDetector, noise, tensor

import baylime_torch as bl

PIXELS = data.chelsea()[:48, 150:214]
PICTURE, X = Image.fromarray(PIXELS), tensor(PIXELS)
BYTES = torch.from_numpy(PIXELS.copy()).permute(2, 0, 1)
SCAN = PIXELS[..., 0].astype(np.uint16) * 12
NORMALISE = T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
GREY_NET = nn.Conv2d(1, 1, 1)


def prepared(preprocess, image, net=None, **declared):
    model = bl.Classifier(net or RedDetector(), preprocess=preprocess, **declared)
    return bl.BayLime(model).prepare(image)


@pytest.fixture(params=["file", "PIL", "array", "floats", "bytes", "tensor"])
def any_form(request, tmp_path):
    PICTURE.save(tmp_path / "a.png")
    forms = {"file": tmp_path / "a.png", "PIL": PICTURE, "array": PIXELS, "floats": PIXELS / 255}
    return (forms | {"bytes": BYTES, "tensor": X})[request.param]


@pytest.mark.parametrize(
    ("preprocess", "takes"),
    [
        (NORMALISE, "auto"),
        (nn.Sequential(T.CenterCrop((48, 64)), NORMALISE), "auto"),
        (T.Compose([T.ToPILImage(), T.ToTensor(), NORMALISE]), "auto"),
        (T.Compose([T.ConvertImageDtype(torch.float32), NORMALISE]), "auto"),
        (v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), NORMALISE]), "auto"),
        (T.Compose([T.CenterCrop((48, 64)), T.ToTensor(), lambda x: NORMALISE(x)]), "auto"),
        (lambda x: NORMALISE(x.float()), "tensor"),
        (lambda image: NORMALISE(tensor(image.convert("RGB"))), "pil"),
        (lambda array: NORMALISE(T.ToTensor()(array.copy())).float(), "array"),
    ],
)
def test_one_picture_has_one_answer_in_any_form(preprocess, takes, any_form):
    image = prepared(preprocess, any_form, takes=takes)
    torch.testing.assert_close(image.input, NORMALISE(X))
    assert (image.photo == PIXELS).all()


@pytest.mark.parametrize(
    "image",
    [
        SCAN,
        SCAN.astype(np.int16) - 1000,
        SCAN[..., None] * 0.37,
        SCAN[None].astype(">f4"),
        PIXELS.astype(np.uint16) * 200,
        (PIXELS / 255).astype(np.float32),
        BYTES,
        BYTES.permute(1, 2, 0),
        X.double()[None],
        noise(3, 3, 3),
    ],
)
def test_a_function_gets_the_same_type_layout_and_units(image):
    seen = []

    def preprocess(given):
        seen.append(given)
        return X

    prepared(preprocess, image)
    assert {(type(x), x.dtype, x.shape) for x in seen} == {(type(image), image.dtype, image.shape)}
    assert (seen[0] == image).all() and seen[0] is not image


@pytest.mark.parametrize(("name", "scan"), [("a.png", SCAN), ("a.tif", SCAN * np.float32(0.1))])
@pytest.mark.parametrize("takes", ["auto", "array"])
def test_a_deep_file_keeps_its_bits(name, scan, takes, tmp_path):
    def preprocess(image):
        return torch.from_numpy(np.asarray(image, np.float32) / 4095)[None]

    Image.fromarray(scan).save(tmp_path / name)
    image = prepared(preprocess, tmp_path / name, GREY_NET, takes=takes)
    assert image.input.equal(preprocess(scan)) and image.frame.cut_off == 0


def test_a_transform_for_8_bits_never_gets_a_clipped_picture(tmp_path):
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save(tmp_path / "a.png")

    def preprocess(image):
        return tensor(image.convert("RGB"))

    with pytest.raises(ValueError, match='takes="pil"'):
        prepared(preprocess, tmp_path / "a.png")
    for image in (
        prepared(preprocess, tmp_path / "a.png", takes="pil"),
        prepared(T.ToTensor(), tmp_path / "a.png"),
    ):
        assert image.input.equal(X[:1].expand(3, -1, -1))


def test_torchvision_steps_with_other_units_get_them():
    scan = SCAN.astype(np.float32) - 1000
    steps = T.Compose([T.ToTensor(), T.Normalize(-200, 400)])
    assert prepared(steps, scan, GREY_NET).input.equal(steps(scan))
    levels = T.Normalize([123.0, 117, 104], [58.0, 57, 57])
    assert prepared(levels, PICTURE).input.equal(levels(BYTES.float()))


@pytest.mark.parametrize("preprocess", [None, T.ToTensor(), NORMALISE, lambda a: T.ToTensor()(a)])
@pytest.mark.parametrize("image", [PIXELS * 1.4 - 20.1, PIXELS * 257.0, PIXELS * -1.0])
def test_floats_past_255_are_refused(preprocess, image):
    with pytest.raises(ValueError, match="255"):
        prepared(preprocess, image)


def test_a_transforms_error_is_shown_with_the_way_out():
    def albumentations(*, image):
        return {"image": tensor(image)}

    with pytest.raises(ValueError, match=r"PIL image.*positional.*takes=.*np\.array") as caught:
        prepared(albumentations, PIXELS)
    assert isinstance(caught.value.__cause__, TypeError)
    assert prepared(lambda a: albumentations(image=a), PICTURE, takes="array").input.equal(X)


def rarely(draw):
    return lambda image: tensor(image).flip(2) if draw() < 0.1 else tensor(image)


@pytest.mark.parametrize(
    "preprocess",
    [
        T.Compose([T.RandomCrop(40), T.ToTensor()]),
        T.Compose([T.RandomHorizontalFlip(0.001), T.ToTensor()]),
        T.Compose([T.Resize(32), T.ColorJitter(0.1), T.ToTensor()]),
        rarely(lambda: torch.rand(())),
        rarely(random.random),
        lambda image, rng=np.random.default_rng(0): tensor(image) + rng.normal(),  # noqa: B008
    ],
)
def test_random_transforms_are_refused(preprocess):
    random.seed(0)
    with torch.random.fork_rng([]), pytest.raises(ValueError, match="random"):
        torch.manual_seed(0)
        prepared(preprocess, PICTURE)


def test_a_random_crop_is_caught_on_the_first_image_that_it_has_room_in():
    crop = T.Compose([T.RandomCrop(20), T.ToTensor()])
    explainer = bl.BayLime(bl.Classifier(RedDetector(), preprocess=crop))
    assert explainer.prepare(PIXELS[:20, :20]).input.equal(X[:, :20, :20])
    with pytest.raises(ValueError, match="random"):
        explainer.prepare(data.chelsea())


def test_further_inputs_are_pointed_to_forward_args():
    for image in ((X, torch.ones(3)), [X, X], {"pixel_values": X}):
        with pytest.raises(ValueError, match="forward_args"):
            bl.BayLime(RedDetector()).prepare(image)


def test_a_preprocessor_can_be_pickled_after_use():
    explainer = bl.BayLime(bl.Classifier(RedDetector(), preprocess=NORMALISE))
    expected = explainer.prepare(PIXELS).input
    assert pickle.loads(pickle.dumps(explainer._preprocess))(PIXELS, False).input.equal(expected)


@pytest.mark.parametrize(
    ("preprocess", "takes"),
    [
        (lambda x: NORMALISE(x / 255), "tensor"),
        (lambda image: torch.tensor(np.array(image) / 65535), "auto"),
        (lambda array: torch.tensor(array / 65535), "array"),
    ],
)
def test_a_transform_for_larger_units_is_refused(preprocess, takes):
    with pytest.raises(ValueError, match="expects larger values"):
        prepared(preprocess, PICTURE, takes=takes)


@pytest.mark.parametrize("first", [T.ToPILImage(), v2.ToDtype(torch.float32, scale=True), None])
@pytest.mark.parametrize("image", [PIXELS * 1.0, PIXELS.astype(int), BYTES.float(), BYTES.short()])
def test_a_librarys_steps_get_whole_numbers_to_255_as_a_photo(first, image):
    rest = [T.ToTensor()] if isinstance(first, T.ToPILImage) else []
    steps = T.Compose([*filter(None, [first]), *rest, NORMALISE])
    torch.testing.assert_close(prepared(steps, image).input, NORMALISE(X))
    with pytest.raises(ValueError, match="255"):
        prepared(steps, image * 1.5)
