"""Time each model family and kind of input against its bare model at its best.

The explanation is whole: decoding, segmenting, the default prior and the fit are included.

    python -m scripts.benchmarks.kinds [--samples 512] [--only NAME ...]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
from torch import nn

import baylime_torch as bl
from baylime_torch.cli.options import example_photo
from scripts.benchmarks.peers import best_bare, run_bare
from scripts.timing import seconds


def named(spec):
    return bl.load_classifier(spec), example_photo()


def on_array(net, size):
    """An untrained network, which takes as long as a trained one, on smooth noise."""
    coarse = torch.rand(1, size[0], *[6] * (len(size) - 1))
    x = nn.functional.interpolate(coarse, size[1:], mode=("bilinear", "trilinear")[len(size) - 3])
    for module in net.modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d | nn.Linear):
            nn.init.kaiming_normal_(module.weight)  # so that the output depends on the input
    return bl.Classifier(net.eval(), returns="logits"), x[0].numpy()


def small_cnn(channels, dims=2):
    conv, pool = getattr(nn, f"Conv{dims}d"), getattr(nn, f"AdaptiveMaxPool{dims}d")
    widths = [channels, 32, 64, 128, 128]
    layers = [m for i in range(4) for m in (conv(widths[i], widths[i + 1], 3, 2, 1), nn.ReLU())]
    return nn.Sequential(*layers, pool(1), nn.Flatten(), nn.Linear(128, 10))


def exported():
    model = bl.load_classifier("timm:resnet18.a1_in1k", device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        path, example = Path(folder) / "net.onnx", (torch.zeros(1, 3, 224, 224),)
        axes = {"x": {0: "n"}}
        torch.onnx.export(
            model.net, example, path, input_names=["x"], dynamic_axes=axes, dynamo=False
        )
        session = onnxruntime.InferenceSession(path)
    return bl.Classifier(session, preprocess=model.preprocess), example_photo()


def large_photo():
    path = Path(tempfile.mkdtemp()) / "photo.jpg"
    bl.read_image(example_photo()).resize((6000, 4000)).save(path)
    return bl.load_classifier("timm:resnet18.a1_in1k"), path


KINDS = {
    "ConvNeXt-T": partial(named, "timm:convnext_tiny.in12k_ft_in1k"),
    "Swin-T": partial(named, "timm:swin_tiny_patch4_window7_224.ms_in1k"),
    "MobileNetV3": partial(named, "timm:mobilenetv3_large_100.ra_in1k"),
    "EfficientNet-B0": partial(named, "timm:efficientnet_b0.ra_in1k"),
    "hf-ResNet-50": partial(named, "hf:microsoft/resnet-50"),
    "ONNX-ResNet-18": exported,
    "24-megapixel-JPEG": large_photo,
    "28x28": lambda: on_array(small_cnn(1), (1, 28, 28)),
    "13-bands": lambda: on_array(timm.create_model("resnet18", in_chans=13), (13, 120, 120)),
    "volume": lambda: on_array(small_cnn(1, 3), (1, 64, 64, 64)),
    "2048x2048": lambda: on_array(small_cnn(3), (3, 2048, 2048)),
}


def bare_onnx(session, x):
    def run(batch):
        session.run(None, {"x": batch})

    runs = [partial(run_bare, run, np.stack([x.numpy()] * size)) for size in (1, 4, 8)]
    return min(runs, key=lambda run: seconds(partial(run, 16)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=512)
    parser.add_argument("--only", nargs="+", default=list(KINDS), choices=list(KINDS))
    arguments = parser.parse_args()
    torch.manual_seed(0)
    for name in arguments.only:
        model, image = KINDS[name]()
        explainer = bl.BayLime(model, progress=False)
        x = explainer.prepare(image).input
        is_module = isinstance(model.net, nn.Module)
        bare = best_bare(model.net, x, explainer.runs_on) if is_module else None
        bare = bare or bare_onnx(model.net, x)
        count = arguments.samples // (8 if x.numel() > 2**22 else 1)
        precision = explainer.explain(image, n_samples=8).settings.precision
        ours = seconds(partial(explainer.explain, image, n_samples=count))
        alone = seconds(partial(bare, count))
        print(
            f"{name}, {count} samples, {precision}: ours {ours:.3f} s, bare {alone:.3f} s, "
            f"ratio {ours / alone:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
