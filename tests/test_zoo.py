"""Loading models by name, from local weights."""

import argparse

import pytest
import safetensors.torch
import timm
import torch
import torchvision
from PIL import Image
from skimage.data import chelsea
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
        bl.load_classifier(f"hf:{tmp_path}")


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
        ("toys:red_classifier", argparse.Namespace(), "more than tensors"),
    ],
)
def test_bad_models_are_named(spec, weights, message, tmp_path):
    torch.save(weights, tmp_path / "w.pt")
    with pytest.raises(ValueError, match=message):
        bl.load_classifier(spec, weights=weights and tmp_path / "w.pt")
