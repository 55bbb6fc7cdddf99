"""A `preprocess` gets what the user's own code would give it."""

import pickle
import random
import struct
import zlib

import numpy as np
import pytest
import tifffile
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


def scripted():
    return torch.jit.script(nn.Sequential(T.ConvertImageDtype(torch.float32), NORMALISE))


LEVELS = v2.Normalize([255 * m for m in NORMALISE.mean], [255 * s for s in NORMALISE.std])
MEAN, STD = (torch.tensor(v).view(3, 1, 1) for v in (NORMALISE.mean, NORMALISE.std))
V2 = v2.Compose([v2.ToDtype(torch.float32, scale=True), NORMALISE])
UNDECLARED = {
    "of a PIL image": lambda image: NORMALISE(tensor(image.convert("RGB"))),
    "of fractions": lambda x: (x - MEAN) / STD,
    "that divides": lambda x: NORMALISE(x.float() / 255),
    "of levels": lambda x: (x - 255 * MEAN) / (255 * STD),
    "around ToTensor": lambda image: NORMALISE(T.ToTensor()(image)),
    "around ToPILImage": lambda x: NORMALISE(tensor(T.ToPILImage()(x))),
    "around v2": lambda x: V2(x),
    "v2 for levels": v2.Compose([v2.ToDtype(torch.float32), LEVELS]),
    "v2 with no scaling": v2.Compose([v2.ToDtype(torch.float32), NORMALISE]),
    "v2, then a function": v2.Compose([v2.ToDtype(torch.float32, scale=True), NORMALISE.forward]),
    "scripted": None,
}
IMAGES = [PICTURE, PIXELS, PIXELS / 255, PIXELS * 1.0, PIXELS.astype(int), BYTES, X, BYTES.float()]


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", UNDECLARED)
def test_a_photo_needs_no_declaration_where_one_reading_fits(name):
    preprocess = UNDECLARED[name] or scripted()
    explainer = bl.BayLime(bl.Classifier(RedDetector(), preprocess=preprocess))
    for image in IMAGES * 2:
        x = explainer.prepare(image).input.float()
        torch.testing.assert_close(x, NORMALISE(X), atol=0.02, rtol=0)


def test_grey_numbers_that_may_be_a_photo_or_a_dark_scan():
    levels = PIXELS[..., 0].astype(np.float32)
    for preprocess, image in [
        (lambda a: a / 255, levels / 255),
        (lambda a: T.ToTensor()(a), levels),
    ]:
        with pytest.raises(ValueError, match="takes="):
            prepared(preprocess, image, GREY_NET)
        declared = prepared(preprocess, image, GREY_NET, takes="array").input
        assert declared.equal(torch.as_tensor(preprocess(image)).view(1, 48, 64))
    for image in (levels, 0 * levels, levels.astype(np.int16)):
        x = prepared(lambda a: T.ToTensor()(a) / 4095, image, GREY_NET).input
        assert x.equal(torch.from_numpy(image)[None] / 4095)


def test_the_reading_says_why_another_form_was_given():
    reading = prepared(UNDECLARED["of fractions"], PICTURE).reading
    assert "tensor from 0 to 1, because" in reading and "PIL image" in reading
    assert "TypeError" in reading


@pytest.mark.parametrize("preprocess", [lambda x: x.float(), lambda x: x.float().sqrt()])
def test_a_tensor_function_that_shows_no_units_is_refused(preprocess):
    with pytest.raises(ValueError, match=r'results differ.*takes=.*"tensor"'):
        prepared(preprocess, PICTURE)
    assert prepared(preprocess, X).input.equal(preprocess(X))
    assert prepared(preprocess, PICTURE, takes="tensor").input.equal(preprocess(X))


def test_a_function_that_takes_any_units_alike_gets_a_file():
    def standardise(x):
        return (x.float() - x.float().mean()) / x.float().std()

    torch.testing.assert_close(prepared(standardise, PICTURE).input, standardise(X))


def test_levels_are_not_given_to_a_declared_function_for_fractions():
    with pytest.raises(ValueError, match="expects smaller values"):
        prepared(NORMALISE, BYTES.float(), takes="tensor")


@pytest.mark.parametrize(
    "scan", [SCAN, SCAN * 20, SCAN.astype(np.int16) - 1000, SCAN * np.float32(0.3), SCAN // 12]
)
def test_a_deep_file_is_a_tensor_in_its_own_units(scan, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", scan, byteorder=">")
    image = prepared(lambda x: x / 1000, tmp_path / "a.tif", GREY_NET, takes="tensor")
    assert image.input.equal(torch.tensor(scan.astype(np.float32))[None] / 1000)


def test_a_big_endian_file_reaches_a_function_as_a_little_endian_one(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", SCAN, byteorder=">")
    image = prepared(lambda image: T.ToTensor()(image) / 4095, tmp_path / "a.tif", GREY_NET)
    assert image.input.equal(torch.tensor(SCAN.astype(np.float32))[None] / 4095)


def wide_png(levels):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    height, width, channels = levels.shape
    header = struct.pack(">2I5B", width, height, 16, 2 if channels == 3 else 6, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [b"IHDR" + header, b"IDAT" + rows, b"IEND"]))


@pytest.mark.parametrize("takes", ["array", "tensor"])
@pytest.mark.parametrize("kind", ["png", "opaque png", "tiff", "planes", "on its side"])
def test_a_colour_file_keeps_its_16_bits(kind, takes, tmp_path):
    levels, path = PIXELS.astype(np.uint16) * 251, tmp_path / "a"
    if "png" in kind:
        alpha = [np.full_like(SCAN, 65535)] * ("opaque" in kind)
        path.write_bytes(wide_png(np.dstack([levels, *alpha])))
    elif kind == "planes":
        tifffile.imwrite(path, levels.transpose(2, 0, 1), photometric="rgb", planarconfig=2)
    else:
        turns, tags = (1, [(274, "H", 1, 6)]) if kind == "on its side" else (0, [])
        tifffile.imwrite(path, np.rot90(levels, turns), photometric="rgb", extratags=tags)
    image = prepared(lambda values: values / 65535, path, takes=takes)
    torch.testing.assert_close(image.input, BYTES * (251 / 65535))


@pytest.mark.parametrize("preprocess", [lambda x: x / 255, lambda x: (x - 0.5) / 0.5])
@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[..., 0]])
def test_a_function_for_8_bits_is_not_given_16(preprocess, pixels, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", pixels.astype(np.uint16) * 257)
    with pytest.raises(ValueError, match="made for 8-bit"):
        prepared(preprocess, tmp_path / "a.tif", takes="tensor")


def test_a_file_whose_white_is_zero_is_the_picture_or_refused(tmp_path):
    stored = 65535 - PIXELS[..., 0].astype(np.uint16) * 257
    tifffile.imwrite(path := tmp_path / "a.tif", stored, photometric="miniswhite")
    for takes in ("auto", "array", "tensor"):
        with pytest.raises(ValueError, match=r"MinIsWhite.*tifffile.*takes="):
            prepared(lambda image: np.asarray(image) / 65535, path, GREY_NET, takes=takes)
    assert prepared(lambda i: T.ToTensor()(i), path, GREY_NET, takes="pil").input.equal(X[:1])


@pytest.mark.parametrize("takes", ["auto", "array", "tensor"])
def test_a_window_on_a_ct_file_is_not_taken_for_8_bits(takes, tmp_path):
    def window(image):
        return torch.from_numpy(np.asarray(image).clip(-160, 240) / 400).float().view(1, 48, 64)

    tifffile.imwrite(tmp_path / "a.tif", scan := SCAN.astype(np.int16) - 1000)
    x = prepared(window, tmp_path / "a.tif", GREY_NET, takes=takes).input
    torch.testing.assert_close(x, window(scan))


def test_every_slice_of_a_scan_keeps_its_units():
    steps = T.Compose([T.CenterCrop(32), T.ToTensor(), T.Normalize(-200, 400)])
    explainer = bl.BayLime(bl.Classifier(GREY_NET, preprocess=steps))
    for scan in (0 * SCAN, SCAN // 12, SCAN):
        scan = scan.astype(np.float32)
        assert explainer.prepare(scan).input.equal(steps(Image.fromarray(scan)))


def test_a_declared_tensor_of_8_bit_bands_is_scaled():
    bands = torch.cat([BYTES, BYTES[:2]])
    image = prepared(lambda x: x, bands, nn.Conv2d(5, 1, 1), takes="tensor")
    assert image.input.equal(bands / 255)
