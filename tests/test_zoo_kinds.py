"""Detectors, segmentation models, embedding models and CLIP load as their libraries run them."""

import pytest
import timm
import torch
import transformers as hf
from PIL import Image
from skimage.data import chelsea
from torch.testing import assert_close
from torchvision import models
from toys import seeded, tensor

import baylime_torch as bl

CAT = Image.fromarray(chelsea())
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER = TINY | {"intermediate_size": 16, "image_size": 32, "patch_size": 8}
SQUARE = {"size": {"height": 32, "width": 32}}


def run(model):
    """Return the prepared cat, and the network's raw outputs for it."""
    image = bl.BayLime(model).prepare(CAT, segments="grid:4")
    with torch.no_grad():
        return image, model.net.cpu()(image.input[None])


def from_torchvision(name, folder, built, **options):
    net = seeded(lambda: models.get_model(name, weights_backbone=None, **built))
    torch.save(net.state_dict(), folder / "w.pt")
    return net, bl.load_classifier(f"torchvision:{name}", weights=folder / "w.pt", **options)


def from_hf(build, processor, folder, **options):
    net = seeded(build)
    net.save_pretrained(folder)
    processor.save_pretrained(folder)
    with torch.no_grad():
        expected = net(**processor(CAT, return_tensors="pt"))
    return expected, bl.load_classifier(f"hf:{folder}", **options)


@pytest.mark.parametrize(
    ("name", "built", "options", "size"),
    [
        ("fasterrcnn_mobilenet_v3_large_320_fpn", {"num_classes": 4}, {}, (320, 481)),
        ("fasterrcnn_mobilenet_v3_large_fpn", {"min_size": 150}, {"size": 150}, (150, 225)),
        ("ssdlite320_mobilenet_v3_large", {"num_classes": 3}, {}, (320, 320)),
    ],
)
def test_a_torchvision_detector(name, built, options, size, tmp_path):
    net, model = from_torchvision(name, tmp_path, built, **options)
    image, [found] = run(model)
    assert model.task == "detection" and image.frame.cut_off == 0 and image.photo.shape[:2] == size
    assert model.labels is None if "num_classes" in built else model.labels[17] == "cat"
    assert_close(
        model.net.transform([image.input])[0].tensors,
        net.transform([tensor(CAT)])[0].tensors,
        atol=1e-3,
        rtol=0,
    )
    assert_close(model.net.state_dict(), net.state_dict())
    assert found.keys() == {"boxes", "labels", "scores"}


@pytest.mark.parametrize("size", [None, 64])
def test_a_torchvision_segmentation_model(size, tmp_path):
    name = "lraspp_mobilenet_v3_large"
    net, model = from_torchvision(name, tmp_path, {"num_classes": 21}, size=size)
    preset = models.get_model_weights(name).DEFAULT.transforms(resize_size=size or 520)
    image, raw = run(model)
    assert model.task == "segmentation" and model.labels[8] == "cat" and image.frame.cut_off == 0
    assert_close(image.input, preset(CAT))
    assert_close(raw["out"], net(preset(CAT)[None])["out"])


def test_a_hugging_face_detector(tmp_path):
    config = hf.YolosConfig(**TOWER | {"image_size": [32, 32]}, id2label={0: "cat", 1: "dog"})
    processor = hf.DetrImageProcessor(size={"shortest_edge": 48, "longest_edge": 80})
    net = seeded(lambda: hf.YolosForObjectDetection(config))
    net.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    model = bl.load_classifier(f"hf:{tmp_path}")
    image, raw = run(model)
    expected = net(processor(CAT, return_tensors="pt").pixel_values)
    assert (model.task, model.labels) == ("detection", ("cat", "dog"))
    assert_close([raw.logits, raw.pred_boxes], [expected.logits, expected.pred_boxes])
    assert image.frame.box_to_original((0, 0, 72, 48)) == (0, 0, 451, 300)

    smaller, _ = run(bl.load_classifier(f"hf:{tmp_path}", size=32))
    assert smaller.input.shape == (3, 32, 48) and smaller.frame.cut_off == 0

    processor.pad_size = {"height": 80, "width": 80}  # boxes are shares of the image without it
    processor.save_pretrained(tmp_path)
    assert run(bl.load_classifier(f"hf:{tmp_path}"))[0].frame == image.frame


def test_a_hugging_face_segmentation_model(tmp_path):
    config = hf.SegformerConfig(hidden_sizes=[8, 8, 10, 8], depths=[1] * 4, num_labels=3)
    processor = hf.SegformerImageProcessor(size={"height": 64, "width": 64})
    expected, model = from_hf(
        lambda: hf.SegformerForSemanticSegmentation(config), processor, tmp_path
    )
    image, raw = run(model)
    assert model.task == "segmentation" and len(model.labels) == 3 and image.frame.cut_off == 0
    assert_close(raw.logits, expected.logits)
    own = bl.load_classifier(f"hf:{tmp_path}", weights=tmp_path / "model.safetensors")
    assert_close(run(own)[1].logits, expected.logits)


def test_a_hugging_face_embedding_model(tmp_path):
    config, processor = hf.Dinov2Config(**TOWER), hf.ViTImageProcessor(**SQUARE)
    expected, model = from_hf(lambda: hf.Dinov2Model(config), processor, tmp_path)
    assert model.task == "embedding" and model.labels is None
    assert_close(run(model)[1].pooler_output, expected.pooler_output)


def test_a_vit_with_no_trained_pooler_gives_its_class_token(tmp_path):
    config, processor = hf.ViTConfig(**TOWER), hf.ViTImageProcessor(**SQUARE)
    expected, model = from_hf(lambda: hf.ViTModel(config, False), processor, tmp_path)
    assert_close(run(model)[1], expected.last_hidden_state[:, 0])


def test_other_heads_are_refused(tmp_path):
    hf.MaskFormerConfig(architectures=["MaskFormerForInstanceSegmentation"]).save_pretrained(
        tmp_path
    )
    hf.ViTImageProcessor().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="MaskFormerForInstanceSegmentation"):
        bl.load_classifier(f"hf:{tmp_path}")


@pytest.mark.parametrize(
    ("name", "classes"), [("test_resnet", 0), ("test_vit", 0), ("test_vit", 3)]
)
def test_a_timm_network_without_its_head(name, classes, tmp_path):
    net = seeded(lambda: timm.create_model(name, num_classes=classes))
    torch.save(net.state_dict(), tmp_path / "w.pt")
    task = "embedding" if classes else None
    model = bl.load_classifier(f"timm:{name}", weights=tmp_path / "w.pt", task=task)
    image, raw = run(model)
    assert model.task == "embedding" and model.labels is None
    assert_close(raw, net.forward_head(net.forward_features(image.input[None]), pre_logits=True))


def test_a_torchvision_classifier_without_its_head(tmp_path):
    net = seeded(models.shufflenet_v2_x0_5)
    torch.save(net.state_dict(), tmp_path / "w.pt")
    spec = "torchvision:shufflenet_v2_x0_5"
    image, raw = run(bl.load_classifier(spec, weights=tmp_path / "w.pt", task="embedding"))
    assert_close(net.fc(raw), net(image.input[None]))


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_clip_classifies_among_prompts(family, tmp_path):
    letters = [f"{letter}{end}" for letter in "abcdgot" for end in ("", "</w>")]
    words = [*letters, "<|startoftext|>", "<|endoftext|>"]
    tokenizer = hf.CLIPTokenizer({word: index for index, word in enumerate(words)}, [])
    text = TINY | {"vocab_size": 16, "max_position_embeddings": 12, "intermediate_size": 16}
    text |= {"bos_token_id": 14, "eos_token_id": 15, "pad_token_id": 15}
    config = getattr(hf, f"{family}Config")(text_config=text, vision_config=TOWER)
    net, processor = (
        seeded(lambda: getattr(hf, f"{family}Model")(config)),
        hf.ViTImageProcessor(**SQUARE),
    )
    for part in (net, tokenizer, processor):
        part.save_pretrained(tmp_path)
    prompts = ["a cat", "a dog", "a bad goat"]
    padding = {"CLIP": {"padding": True}, "Siglip": {"padding": "max_length", "max_length": 12}}
    tokens = tokenizer(prompts, return_tensors="pt", **padding[family])
    expected = net(**tokens, **processor(CAT, return_tensors="pt"))
    logits = expected.logits_per_image[0]
    chances = logits.softmax(0) if family == "CLIP" else logits.sigmoid()

    model = bl.load_classifier(f"hf:{tmp_path}", labels=prompts)
    ex = bl.BayLime(model).explain(CAT, target="a dog", n_samples=8)
    assert ex.prediction == pytest.approx(chances[1].item(), abs=1e-4) and "gradcam" in ex.trust
    assert not any("text_model" in key for key in model.net.state_dict())

    plain = bl.load_classifier(f"hf:{tmp_path}")
    assert plain.task == "embedding"
    assert_close(torch.nn.functional.normalize(run(plain)[1]), expected.image_embeds)
    with pytest.raises(ValueError, match="over 12 tokens"):
        bl.load_classifier(f"hf:{tmp_path}", labels=["a cat", "a dog" * 9])
