"""The map between the user's image and the model's input."""

import dataclasses

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image, ImageOps
from skimage import data
from torch.nn.functional import interpolate
from torchvision import transforms as T
from torchvision.transforms import functional as F
from toys import RedDetector, tensor

import baylime_torch as bl
from baylime_torch.image.frame import Frame

PHOTO = data.chelsea()[:, :449]
BOX = (180, 110, 250, 190)


def detr(**options):
    import transformers

    return transformers.DetrImageProcessor(
        size={"shortest_edge": 96, "longest_edge": 128}, **options
    )


def standardised(image):
    x = tensor(image.resize((80, 64)))
    return (x - x.mean()) / x.std()


TRANSFORMS = {
    "none": lambda: None,
    "timm": lambda: timm.data.create_transform(96),
    "timm with a border": lambda: timm.data.create_transform(96, crop_mode="border"),
    "torchvision": torchvision.models.ResNet18_Weights.DEFAULT.transforms,
    "squash": lambda: T.Compose([T.Resize((50, 70)), T.ToTensor()]),
    "native crop": lambda: T.Compose([T.CenterCrop((120, 131)), T.ToTensor()]),
    "crop that pads": lambda: T.Compose([T.Resize(60), T.CenterCrop(80), T.ToTensor()]),
    "crop, then pad": lambda: T.Compose([T.CenterCrop(160), T.Pad((5, 30), 90), T.ToTensor()]),
    "off centre": lambda: lambda im: tensor(im.crop((150, 20, 400, 220)).resize((100, 100))),
    "enlarged": lambda: lambda im: tensor(im.crop((170, 100, 260, 200)).resize((200, 210))),
    "flip": lambda: lambda im: tensor(ImageOps.mirror(im.crop((90, 0, 300, 300)))),
    "letterbox": lambda: lambda im: tensor(ImageOps.pad(im, (96, 96), color=(114,) * 3)),
    "grey": lambda: lambda im: tensor(im.convert("L").convert("RGB").resize((90, 60))),
    "aliased": lambda: lambda im: interpolate(tensor(im)[None, :, 50:], (64, 64))[0],
    "BGR levels": lambda: lambda im: tensor(F.center_crop(im, 200)).flip(0) * 255 - 110,
    "standardised": lambda: standardised,
    "detector": detr,
    "padded detector": lambda: detr(do_pad=True, pad_size={"height": 128, "width": 160}),
}


def explainer_with(preprocess, **declared):
    return bl.BayLime(bl.Classifier(RedDetector(), preprocess=preprocess, **declared))


def extent(mask):
    rows, columns = np.nonzero(np.asarray(mask))
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_box_lands_where_the_transform_puts_its_pixels(name):
    explainer = explainer_with(TRANSFORMS[name]())
    mask = np.zeros(PHOTO.shape[:2], bool)
    mask[BOX[1] : BOX[3], BOX[0] : BOX[2]] = True
    dark, lit = (np.where(mask[..., None], level, PHOTO // 8).astype("uint8") for level in (0, 255))
    change = (explainer.prepare(lit).input - explainer.prepare(dark).input)[1]
    landed = change > (change.max() + change.min().clamp_max(0)) / 2
    frame = explainer.prepare(PHOTO).frame
    assert frame.box_to_input(BOX) == pytest.approx(extent(landed), abs=1)
    assert extent(frame.to_input(mask)) == pytest.approx(extent(landed), abs=1)
    assert frame.box_to_original(frame.box_to_input(BOX)) == pytest.approx(BOX)
    pixel = max(449 / min(frame.input_size), 1)
    assert extent(frame.to_original(landed)) == pytest.approx(BOX, abs=pixel)


@pytest.mark.parametrize("seed", range(20))
def test_measured_frames_agree_with_torchvisions_arithmetic(seed):
    rng = np.random.default_rng(seed)
    side = int(rng.integers(24, 200))
    steps = [T.Resize(side + int(rng.integers(40)))] * (seed % 3 > 0) + [T.CenterCrop(side)]
    stock = T.Compose([*steps, T.ToTensor()])
    shape = (*rng.integers(200, 1200 if seed % 5 == 0 else 500, 2), 3)
    noise = rng.integers(0, 256, shape, "uint8")
    photo = np.array(Image.fromarray(PHOTO).resize(shape[1::-1])) if seed % 2 else noise
    read, measured = (explainer_with(t).prepare(photo).frame for t in (stock, lambda x: stock(x)))
    box = (0, 0, side, side)
    assert measured.box_to_input(read.box_to_original(box)) == pytest.approx(box, abs=0.65)


def to_content(image):
    return tensor(image.crop(image.getbbox()).resize((64, 64)))


def fussy(image):
    assert np.asarray(image).std() > 1, "no face found"
    return tensor(image)


@pytest.mark.parametrize(
    ("preprocess", "why"),
    [
        (lambda im: tensor(im.rotate(20)), "does more than"),
        (lambda im: tensor(im.resize((64, 64))).transpose(1, 2), "does more than"),
        (lambda im: standardised(F.center_crop(im, 250)), "does more than"),
        (to_content, "moves this image|does more than"),
        (fussy, "no face found"),
    ],
)
def test_a_geometry_that_cannot_be_known_is_not_guessed(preprocess, why):
    framed = np.pad(PHOTO, ((60, 0), (0, 90), (0, 0)))
    explainer = explainer_with(preprocess)
    result = explainer.explain(framed, n_samples=8)
    with pytest.raises(ValueError, match=why):
        result.heatmap(original=True)
    if result.heatmap().shape != framed.shape[:2]:
        for given in ("region", "prior", "segments"):
            with pytest.raises(ValueError, match="not known"):
                explainer.explain(framed, n_samples=8, **{given: np.ones(framed.shape[:2])})


def test_a_windowed_scan_and_a_volume_have_frames():
    scan = data.camera()[::2, ::2].astype("int16") * 8 - 1000

    def window(hu):
        return interpolate(torch.from_numpy(hu.clip(-200, 400) / 400).float()[None, None], 64)[0]

    frame = bl.BayLime(bl.Classifier(len, preprocess=window)).prepare(scan).frame
    assert frame == Frame.whole((256, 256), (64, 64))
    volume = torch.rand(1, 20, 30, 40, generator=torch.Generator().manual_seed(0))
    frame = (
        bl.BayLime(bl.Classifier(len, preprocess=lambda v: v[:, 4:16, 5:])).prepare(volume).frame
    )
    assert frame.to_input(volume).equal(volume[:, 4:16, 5:])


def test_averaging_is_exact():
    values = torch.arange(48.0).view(6, 8) ** 2
    frame = Frame((6, 8), (3, 3), ((0, 6, 0, 3), (2, 6, 1, 3)))
    expected = values[:, 2:6].view(3, 2, 2, 2).mean((1, 3)).double()
    assert frame.to_input(values, average=True).equal(torch.cat([0 * expected[:, :1], expected], 1))
    assert frame.cut_off == 0.5


CROP = T.Compose([T.Resize(32), T.CenterCrop(32), T.ToTensor()])


@pytest.fixture
def turned(tmp_path):
    """A large JPEG that is stored on its side. Upright, it is 600 by 900 with a red square."""
    upright = np.full((600, 900, 3), 40, "uint8")
    upright[150:300, 300:450] = 255, 0, 0
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "a.jpg", exif=exif)
    return tmp_path / "a.jpg", upright[..., 0] > 200


def test_a_heat_map_comes_back_at_the_size_of_the_photo_and_is_saved(turned, tmp_path):
    path, square = turned
    explainer_with(CROP).explain(path, segments="grid:16", n_samples=64).save(
        tmp_path / "a.baylime"
    )
    result = bl.load(tmp_path / "a.baylime")
    heat = result.heatmap(original=True)
    assert ((heat == heat.max()).numpy() == square).all()
    assert not heat[:, :150].any() and not heat[:, 750:].any()
    assert str(result.frame) == "900 x 600 to 32 x 32, with 33% of the image cut off"
    older = dataclasses.replace(result, frame=None)
    for needs_frame in (lambda: older.heatmap(original=True), lambda: older.refit(square)):
        with pytest.raises(ValueError, match="did not keep how the image was cropped"):
            needs_frame()


def saved_as(form, mask, folder):
    levels = (mask * 255).astype("uint8")
    palette = Image.fromarray(mask.astype("uint8"))
    palette.putpalette([0, 0, 0, 128, 128, 128])
    pictures = {
        "grey.png": Image.fromarray(levels),
        "bits.png": Image.fromarray(mask),
        "palette.png": palette,
        "rgb.bmp": Image.fromarray(np.dstack([levels] * 3)),
        "layer.png": Image.fromarray(np.dstack([0 * levels] * 3 + [levels])),
        "lossy.jpg": Image.fromarray(levels),
    }
    if form == "array":
        return mask
    pictures[form].save(folder / form)
    return str(folder / form)


@pytest.mark.parametrize(
    "form", ["array", "grey.png", "bits.png", "palette.png", "rgb.bmp", "layer.png", "lossy.jpg"]
)
def test_maps_are_taken_at_either_size_and_as_files(turned, form, tmp_path):
    (path, square), explainer = turned, explainer_with(CROP)
    small, given = np.zeros((32, 32), bool), saved_as(form, square, tmp_path)
    small[8:16, 8:16] = True
    assert ((explainer.prepare(path, region=given).segments.index >= 0).numpy() == small).all()
    options = {"segments": "grid:16", "n_samples": 32}
    result, expected = (explainer.explain(path, prior=p, **options) for p in (given, small))
    for shapes in (result.prior, expected.refit(given).prior):
        torch.testing.assert_close(
            shapes.values / shapes.values.max(), expected.prior.values / 64, atol=0.01, rtol=0
        )
    assert bl.metrics.localisation(result, given).iou == 1
    if form != "lossy.jpg":
        index = explainer.prepare(path, segments=given).segments.index
        assert ((index == index[10, 10]).numpy() == small).all()


def test_maps_that_cannot_be_placed_are_refused(turned, tmp_path):
    (path, square), explainer = turned, explainer_with(CROP)
    Image.fromarray(PHOTO).save(tmp_path / "jet.png")
    for options, message in [
        ({"region": square.T}, r"upright image, \(600, 900\)"),
        ({"region": np.roll(square, -300, 1)}, "outside what the model sees"),
        ({"segments": path}, "JPEG does not keep labels"),
        ({"prior": tmp_path / "jet.png"}, "Save it in grey"),
        ({"prior": "missing.png"}, "no such file"),
    ]:
        with pytest.raises(ValueError, match=message):
            explainer.explain(path, n_samples=8, **options)


def test_an_overlay_comes_back_at_the_size_of_the_photo(turned):
    path, square = turned
    ex = explainer_with(CROP).explain(path, segments="grid:16", n_samples=64)
    whole = np.asarray(bl.read_image(path))
    for original in (True, path, Image.open(path), whole):
        picture = ex.overlay(original=original).astype(int)
        coloured = np.ptp(picture, axis=2) > 60
        assert picture.shape == (600, 900, 3) and (coloured == square).all()
    assert (ex.overlay("photo", whole) == whole).all()
    kept = ex.overlay("photo", original=True).astype(int)
    assert np.abs(kept - whole)[:, 170:730].mean() < 3 and (kept[:, :130] == 128).all()
    with pytest.raises(ValueError, match=r"had \(600, 900\)"):
        ex.overlay(original=PHOTO)


def test_where_both_sizes_are_equal_a_picture_is_of_the_photo_and_an_array_of_the_input():
    explainer = explainer_with(T.Compose([T.Resize(64), T.CenterCrop(32), T.ToTensor()]))
    drawn, seen = np.zeros((2, 32, 32), bool)
    drawn[8:12, 8:12], seen[:8, :8] = True, True
    photo, options = PHOTO[:32, :32], {"segments": "grid:16", "n_samples": 8}
    for given in (Image.fromarray(drawn), seen):
        assert ((explainer.prepare(photo, region=given).segments.index >= 0).numpy() == seen).all()
        prior = explainer.explain(photo, prior=given, **options).prior
        assert prior.values.flatten().nonzero().tolist() == [[0]]
    segmenter = bl.BayLime(dataclasses.replace(explainer.model, net=lambda x: 4 * x), prior=None)
    ex = segmenter.explain(photo, target=bl.Pixels(drawn, 0), **options)
    assert (ex.target.mask.numpy() == seen).all()
    assert segmenter.extend(ex, photo, 8).target == ex.target
