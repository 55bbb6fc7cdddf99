"""Loading models by name, from local weights."""

import argparse
import json
import pathlib

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from PIL import Image
from skimage.data import chelsea
from torchvision import transforms as T
from toys import RedDetector, seeded

import baylime_torch as bl

CAT = Image.fromarray(chelsea())


def same_outputs(model, net, x):
    return torch.allclose(model.net.cpu()(x[None]), net(x[None]))


@pytest.mark.parametrize("classes", [1000, 3])
def test_timm_gets_its_own_preprocessing_and_names(classes, tmp_path):
    net = seeded(lambda: timm.create_model("test_vit.r160_in1k", num_classes=classes))
    safetensors.torch.save_file(net.state_dict(), tmp_path / "w.safetensors")
    before = torch.get_rng_state()
    model = bl.load_classifier("timm:test_vit.r160_in1k", weights=tmp_path / "w.safetensors")
    assert torch.get_rng_state().equal(before)
    white = model.preprocess(Image.new("RGB", (300, 200), "white"))
    assert white.shape == (3, 160, 160) and (white == 1).all() and same_outputs(model, net, white)
    assert model.labels[281].startswith("tabby") if classes == 1000 else model.labels is None


@pytest.mark.parametrize(("name", "classes"), [("squeezenet1_1", 1000), ("regnet_y_400mf", 4)])
def test_torchvision_from_a_training_checkpoint(name, classes, tmp_path):
    net = seeded(lambda: torchvision.models.get_model(name, num_classes=classes))
    state = {"epoch": 3, "state_dict": net.state_dict(prefix="model.module.")}
    torch.save(state, tmp_path / "w.pt")
    model = bl.load_classifier(f"torchvision:{name}", weights=tmp_path / "w.pt")
    x = torchvision.models.get_model_weights(name).DEFAULT.transforms()(CAT)
    assert model.preprocess(CAT).equal(x) and same_outputs(model, net, x)
    assert model.labels[281] == "tabby" if classes == 1000 else model.labels is None


def test_hugging_face_folder(tmp_path):
    import transformers as hf

    config = hf.ResNetConfig(hidden_sizes=[8, 16], depths=[1, 1], id2label={0: "cat", 1: "dog"})
    net = seeded(lambda: hf.ResNetForImageClassification(config))
    processor = hf.ViTImageProcessor(size={"height": 32, "width": 32})
    net.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    result = bl.BayLime(bl.load_classifier(f"hf:{tmp_path}")).explain(
        CAT, target="dog", n_samples=8
    )
    expected = net(**processor(CAT, return_tensors="pt")).logits.softmax(1)[0, 1].item()
    assert result.prediction == pytest.approx(expected, abs=1e-3) and "gradcam" in result.trust

    net.resnet.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no trained weights"):
        bl.load_classifier(f"hf:{tmp_path}", task="multiclass")


def test_own_factory_with_weights_and_a_labels_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_models.py").write_text("from toys import RedDetector as build")
    (tmp_path / "labels.txt").write_bytes("\ufeffplain\r\nrosé \r\n\r\n".encode())
    torch.save(RedDetector().state_dict() | {"fc.bias": torch.ones(2)}, "w.pt")
    for spec in ("my_models:build", "./my_models.py:build"):
        model = bl.load_classifier(spec, weights="w.pt", labels="labels.txt")
        assert model.labels == ("plain", "rosé") and model.net.fc.bias.tolist() == [1, 1]


def bare_timm():
    return timm.create_model("test_vit.r160_in1k")


def test_a_factory_of_a_timm_network_gets_its_preprocessing():
    assert bl.load_classifier("test_zoo:bare_timm").preprocess(CAT).shape == (3, 160, 160)


@pytest.mark.parametrize(
    ("spec", "weights", "message"),
    [
        ("resnet50", None, "Write timm:NAME"),
        ("timm:resnet50.tv_in1", None, "Did you mean timm:resnet50.tv_in1k"),
        ("torchvision:resnet5", None, "Did you mean torchvision:resnet50"),
        ("torchvision:resnet50.V9", None, "Unknown model"),
        ("no_such_module:build", None, "No module named"),
        ("toys:nothing", None, "has no 'nothing'"),
        ("toys:red_classifier", {"other": torch.ones(1)}, "do not fit"),
        ("toys:red_classifier", argparse.Namespace(), "not a state dict"),
        ("toys:red_classifier", RedDetector(), r"more than tensors \(toys.RedDetector"),
    ],
)
def test_bad_models_are_named(spec, weights, message, tmp_path):
    torch.save(weights, tmp_path / "w.pt")
    with pytest.raises(ValueError, match=message):
        bl.load_classifier(spec, weights=weights and tmp_path / "w.pt")


def small_resnet(**options):
    return seeded(lambda: timm.create_model("test_resnet", num_classes=3, **options))


def load_saved(saved, folder, spec="timm:test_resnet", **options):
    torch.save(saved, folder / "last.pth.tar")
    return bl.load_classifier(spec, weights=folder / "last.pth.tar", device="cpu", **options)


def plain_transform(*geometry, mean=0.5, std=0.25):
    return T.Compose([*geometry, T.ToTensor(), T.Normalize(mean, std)])


@pytest.mark.parametrize(
    ("prefix", "extras"),
    [
        ("model.", ["criterion.pos_weight", "val_acc.tp", "train_metrics.f1.fp"]),
        ("module.backbone._orig_mod.", ["module.loss_fn.weight"]),
        ("net.", ["ema.module.fc.weight", "class_weights"]),
    ],
)
def test_a_training_modules_other_keys_are_left_out(prefix, extras, tmp_path):
    net = small_resnet()
    state = net.state_dict(prefix=prefix) | dict.fromkeys(extras, torch.ones(7))
    saved = {"state_dict": state, "best": np.float64(0.9), "counts": np.arange(3)}
    saved["hyper_parameters"] = {"folder": pathlib.Path("data")}
    allowed = set(torch.serialization.get_safe_globals())
    assert same_outputs(load_saved(saved, tmp_path), net, torch.ones(3, 32, 32))
    assert set(torch.serialization.get_safe_globals()) == allowed


@pytest.mark.parametrize("key", ["head.weight", "mean"])
def test_keys_that_may_bear_on_the_prediction_are_not_dropped(key, tmp_path):
    state = small_resnet().state_dict(prefix="model.") | {key: torch.ones(3)}
    with pytest.raises(ValueError, match=rf"\(left over: {key}\)"):
        load_saved({"state_dict": state}, tmp_path)


@pytest.mark.parametrize(
    ("plain", "averaged"), [("state_dict", "state_dict_ema"), ("model", "model_ema")]
)
def test_averaged_weights_are_taken_as_timm_takes_them(plain, averaged, tmp_path):
    other = seeded(lambda: timm.create_model("test_resnet", num_classes=3), 1)
    saved = {plain: small_resnet().state_dict(), averaged: other.state_dict(prefix="module.")}
    model, net = load_saved(saved, tmp_path), small_resnet()
    timm.models.load_checkpoint(net, str(tmp_path / "last.pth.tar"))
    assert model.net.fc.weight.equal(net.fc.weight) and net.fc.weight.equal(other.fc.weight)


def test_a_data_modules_settings_come_before_the_models(tmp_path):
    data = {"image_size": 48, "mean": torch.full((3,), 0.5), "std": 0.25}
    saved = {"state_dict": small_resnet().state_dict(), "hyper_parameters": {"img_size": 96}}
    saved["datamodule_hyper_parameters"] = data
    white = load_saved(saved, tmp_path).preprocess(Image.new("RGB", (90, 90), "white"))
    assert white.shape == (3, 48, 48) and (white == 2).all()
    data["mean"] = np.full(3, 0.5)  # which is not read, as only pickle could
    with pytest.raises(ValueError, match="Give it as mean"):
        load_saved(saved, tmp_path)
    assert load_saved(saved, tmp_path, mean=0.5).preprocess(CAT).shape == (3, 48, 48)


def test_a_vit_of_another_size_is_pointed_to_size(tmp_path):
    net = seeded(lambda: timm.create_model("test_vit", img_size=64))
    with pytest.raises(ValueError, match=r"pos_embed.*give that as size"):
        load_saved(net.state_dict(), tmp_path, "timm:test_vit")
    model = load_saved(net.state_dict(), tmp_path, "timm:test_vit", size=64)
    assert same_outputs(model, net, model.preprocess(CAT))


def test_the_preprocessing_is_the_checkpoints_unless_options_say_otherwise(tmp_path):
    args = argparse.Namespace(img_size=48, input_size=None, crop_pct=0.75, interpolation="bilinear")
    args.mean, args.std = [0.5] * 3, [0.25] * 3
    saved = {"state_dict": small_resnet().state_dict(), "args": args}
    for options, expected in [
        ({}, plain_transform(T.Resize(64), T.CenterCrop(48))),
        ({"crop": "none", "size": (40, 56)}, plain_transform(T.Resize((40, 56)))),
        (
            {"crop": 1, "mean": 0, "std": 1},
            plain_transform(T.Resize(48), T.CenterCrop(48), mean=0, std=1),
        ),
    ]:
        assert load_saved(saved, tmp_path, **options).preprocess(CAT).equal(expected(CAT))
    for options in ({"crop": 87}, {"mean": (123, 117, 104)}, {"std": (1, 1)}, {"size": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            load_saved(saved, tmp_path, **options)


def test_the_checkpoint_of_torchvisions_training_script(tmp_path):
    net = seeded(lambda: torchvision.models.mnasnet0_5(num_classes=4))
    args = argparse.Namespace(val_resize_size=232, val_crop_size=176, interpolation="bilinear")
    expected = plain_transform(T.Resize(232), T.CenterCrop(176))(CAT)
    for state in (net.state_dict(prefix="module."), dict(net.state_dict())):
        saved = {"model": state, "args": args}
        model = load_saved(saved, tmp_path, "torchvision:mnasnet0_5", mean=0.5, std=0.25)
        assert model.preprocess(CAT).equal(expected) and same_outputs(model, net, expected)


def test_densenets_old_keys(tmp_path):
    net = seeded(torchvision.models.densenet121)
    state = {k: v for k, v in net.state_dict().items() if "num_batches" not in k}
    for part in ("norm1", "conv1", "norm2", "conv2"):
        old = f".{part[:-1]}.{part[-1]}."
        state = {k.replace(f".{part}.", old): v for k, v in state.items()}
    assert same_outputs(
        load_saved(state, tmp_path, "torchvision:densenet121"), net, torch.ones(3, 32, 32)
    )


@pytest.mark.parametrize("channels", [1, 4])
@pytest.mark.parametrize("spec", ["timm:test_resnet", "timm:test_vit", "torchvision:squeezenet1_1"])
def test_one_or_four_input_channels(spec, channels, tmp_path):
    if spec.startswith("timm"):
        net = seeded(lambda: timm.create_model(spec[5:], in_chans=channels, num_classes=3))
    else:
        net = seeded(lambda: torchvision.models.squeezenet1_1(num_classes=3))
        net.features[0] = seeded(lambda: torch.nn.Conv2d(channels, 64, 3, 2))
    model = load_saved(net.state_dict(), tmp_path, spec, size=160, crop="none", mean=0.5, std=0.25)
    image = CAT if channels == 1 else CAT.convert("RGBA")
    x = plain_transform()(
        image.resize((160, 160), 3 if spec == "timm:test_vit" else 2).convert(
            "L" if channels == 1 else "RGBA"
        )
    )
    assert bl.BayLime(model).prepare(image).input.equal(x) and same_outputs(model, net, x)
    if channels == 4:
        with pytest.raises(ValueError, match="takes 4 channels"):
            bl.BayLime(model).prepare(CAT)


def test_a_timm_folder_brings_its_size_and_names(tmp_path):
    net = seeded(lambda: timm.create_model("test_vit", img_size=64, num_classes=2))
    safetensors.torch.save_file(net.state_dict(), tmp_path / "model.safetensors")
    config = {"label_names": ["cat", "dog"], "pretrained_cfg": {"input_size": [3, 64, 64]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = bl.load_classifier("timm:test_vit", weights=tmp_path / "model.safetensors")
    assert model.labels == ("cat", "dog") and same_outputs(model, net, model.preprocess(CAT))


def test_a_vits_own_safetensors(tmp_path):
    import transformers as hf

    def saved(folder, classes, side=32):
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = hf.ViTConfig(**sizes, intermediate_size=8, image_size=side, num_labels=classes)
        net = seeded(lambda: hf.ViTForImageClassification(config), classes)
        net.save_pretrained(tmp_path / folder)
        return net

    saved("base", 5)
    hf.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "base")
    net, x, spec = saved("tuned", 3), torch.ones(1, 3, 32, 32), f"hf:{tmp_path / 'base'}"
    alone = tmp_path / "alone.safetensors"
    alone.write_bytes((tmp_path / "tuned/model.safetensors").read_bytes())
    torch.save({"state_dict": net.state_dict(prefix="model.")}, tmp_path / "last.ckpt")
    for weights in (tmp_path / "tuned/model.safetensors", alone, tmp_path / "last.ckpt"):
        model = bl.load_classifier(spec, weights=weights, device="cpu")
        assert model.net(x).logits.equal(net(x).logits) and len(model.labels) == 3
    expected = plain_transform(T.Resize((32, 32)), std=0.25)(CAT)
    assert bl.load_classifier(spec, std=0.25).preprocess(CAT).equal(expected)
    net, x = saved("large", 3, 48), torch.ones(1, 3, 48, 48)
    torch.save(net.state_dict(), tmp_path / "large.pt")
    with pytest.raises(ValueError, match="give that as size"):
        bl.load_classifier(spec, weights=tmp_path / "large.pt")
    model = bl.load_classifier(spec, weights=tmp_path / "large.pt", size=48, device="cpu")
    assert model.net(x).logits.equal(net(x).logits)


@pytest.mark.parametrize(("extra", "shown"), [("a.num_batches_tracked", False), ("a.bias", True)])
def test_transformers_reports_only_what_matters(extra, shown, tmp_path, capfd, caplog):
    import transformers as hf

    net = hf.ResNetForImageClassification(hf.ResNetConfig(hidden_sizes=[8], depths=[1]))
    net.save_pretrained(tmp_path, state_dict=net.state_dict() | {extra: torch.ones(1)})
    hf.ViTImageProcessor().save_pretrained(tmp_path)
    capfd.readouterr()
    hf.logging.add_handler(caplog.handler)
    try:
        bl.load_classifier(f"hf:{tmp_path}")
        assert (extra in caplog.text) == shown and "Loading weights" not in capfd.readouterr().err
        caplog.clear()
        type(net).from_pretrained(tmp_path)  # the user's own call is as it was
        assert extra in caplog.text or not shown
        assert "Loading weights" in capfd.readouterr().err
    finally:
        hf.logging.remove_handler(caplog.handler)


def softmax_timm():
    net = small_resnet()
    net.fc.bias.data[1] = 4
    net.fc = torch.nn.Sequential(net.fc, torch.nn.Softmax(1))
    return net


def test_a_factorys_softmax_head_is_not_applied_twice():
    model = bl.load_classifier("test_zoo:softmax_timm", device="cpu")
    expected = model.net(model.preprocess(CAT)[None]).max().item()
    assert bl.BayLime(model).explain(CAT, n_samples=4).prediction == pytest.approx(
        expected, abs=2e-3
    )


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("2,bird\n0,cat\n1,dog\n", "cat|dog|bird"),
        ("id\tname\n1\tdog\n0\tcat, feline\n", "cat, feline|dog"),
        ("1 dog\n0 cat", "cat|dog"),
        ("dog 1\ncat 0", "cat|dog"),
        ('label;index\n"dog";2\n"cat";1', "cat|dog"),
        ("{1: 'dog',\n 0: 'cat'}", "cat|dog"),
        ('{"dog": 1, "cat": 0}', "cat|dog"),
        ('["cat", "dog"]', "cat|dog"),
        ("1=dog\n0=cat", "cat|dog"),
        ("dog => 1\ncat => 0", "cat|dog"),
        ("1 - dog\n0 - cat", "cat|dog"),
        ("2. dog\n1. cat", "cat|dog"),
        (",0\n0,cat\n1,dog", "cat|dog"),
        (",id,name\n0,1,dog\n1,0,cat", "cat|dog"),
        ("Nr;Tier\n1;dog\n0;cat", "cat|dog"),
        ("names:\n  1: dog\n  0: cat", "cat|dog"),
        ('{"dog": "1", "cat": "0"}', "cat|dog"),
        ("0_cat\n1_dog", "0_cat|1_dog"),
        ("10 - 19\n20 - 29", "10 - 19|20 - 29"),
        ("stage=2\nstage=1", "stage=2|stage=1"),
        ("1_dog\n0_cat", None),
        ("30 mph\n20 mph", "30 mph|20 mph"),
        ("grade 0\ngrade 1", "grade 0|grade 1"),
        ("7\n3", "7|3"),
        ("class\nlabel", "class|label"),
        ("0,cat\n2,dog", None),
        ("2 dog\n1 cat", None),
    ],
)
def test_label_files_are_read_by_their_numbers(text, names, tmp_path):
    (tmp_path / "labels.txt").write_text(text)
    load = lambda: bl.load_classifier("toys:red_classifier", labels=tmp_path / "labels.txt")  # noqa: E731
    if names:
        assert "|".join(load().labels) == names
    else:
        with pytest.raises(ValueError, match=r"labels\.txt"):
            load()


def test_a_timm_checkpoint_brings_its_pooling_and_activation(tmp_path):
    net = small_resnet(global_pool="max", act_layer="silu")
    args = argparse.Namespace(gp="max", model_kwargs={"act_layer": "silu", "checkpoint_path": "x"})
    torch.save({"state_dict": net.state_dict(), "args": args}, tmp_path / "w.pth.tar")
    model = bl.load_classifier("timm:test_resnet", weights=tmp_path / "w.pth.tar")
    assert same_outputs(model, net, model.preprocess(CAT))


def test_objects_among_lightnings_hyperparameters_are_passed_over(tmp_path):
    net = small_resnet()
    saved = {"loss": torch.nn.CrossEntropyLoss(torch.ones(3)), "optimiser": torch.optim.Adam}
    saved |= {"transform": T.Compose([T.Resize(8)]), "image_size": 64, "std": 0.02}
    state = {"state_dict": net.state_dict(prefix="backbone."), "hyper_parameters": saved}
    torch.save(state | {"rng": np.random.RandomState(0).get_state()}, tmp_path / "w.ckpt")
    model = bl.load_classifier("timm:test_resnet", weights=tmp_path / "w.ckpt")
    white = model.preprocess(Image.new("RGB", (90, 90), "white"))
    assert white.shape == (3, 64, 64) and (white == 1).all() and same_outputs(model, net, white)
