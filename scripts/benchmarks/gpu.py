"""Measure each speed goal on a GPU, and print the table for the speed page.

    python -m scripts.benchmarks.gpu [--photos FOLDER] [--rehearse]

It downloads nothing. A network whose weights are not in the Hugging Face cache runs untrained.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from skimage import data

import baylime_torch as bl
from baylime_torch.audit.sources import find_images
from baylime_torch.base.devices import checked_device
from scripts.benchmarks import audit, peers

NAME = "resnet50.tv_in1k"


def is_at_hand(name):
    return isinstance(try_to_load_from_cache(f"timm/{name}", "model.safetensors"), str)


def crops(count):
    """Return crops of the photos that scikit-image ships, at a usual ImageNet size."""
    rng, photos = np.random.default_rng(0), [data.chelsea(), data.coffee(), data.astronaut()]
    boxes = np.c_[rng.integers(0, 60, (count, 2)), rng.integers(240, 300, (count, 2))].tolist()
    return [Image.fromarray(photos[i % 3]).resize((500, 375), box=b) for i, b in enumerate(boxes)]


def model():
    """Return the network that is timed. An untrained one gets the statistics of real photos."""
    name = os.environ.get("BAYLIME_TIMED_MODEL", NAME)
    if is_at_hand(name):
        return bl.load_classifier(f"timm:{name}")
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        net = timm.create_model(name)
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
        for layer in net.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = None
                layer.weight.clamp_(min=0.1)  # timm starts each residual branch at zero
        net(torch.stack([transform(photo) for photo in crops(8)]))
    return bl.Classifier(net.eval(), preprocess=transform, returns="logits", name=name)


def row(measure, goal, value, how, at_most=False):
    met = value <= goal if at_most else value >= goal
    bound = f"at {'most' if at_most else 'least'} {goal:g}"
    print(f"| {measure} | {bound} | {value:.2f} | {'yes' if met else 'no'} | {how} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--photos", help="a folder of JPEGs; by default, crops of bundled photos")
    parser.add_argument("--rehearse", action="store_true", help="a tiny run, to try the script")
    arguments = parser.parse_args()
    device = checked_device("cuda")
    name, many, few, images = (
        ("test_resnet", 8, 4, 2) if arguments.rehearse else (NAME, 1000, 256, 150)
    )
    os.environ["BAYLIME_TIMED_MODEL"] = name
    print(
        f"{name}, {'pretrained' if is_at_hand(name) else 'untrained'}, on one "
        f"{torch.cuda.get_device_properties(device).name} with torch {torch.__version__}.\n\n"
        "| Measure | Goal | Measured | Met | How it ran |\n|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for number, photo in enumerate([] if arguments.photos else crops(images)):
            photo.save(scratch / f"{number}.jpg", quality=90)
        photos = [item.path for item in find_images([arguments.photos or folder])]
        classifier = model()
        classifier.net.to(device)

        def against_captum(compile):
            [found] = peers.compare(classifier, photos[0], device, [many], ["Captum"], compile, 5)
            (times, settings), ours = found, "compiled" if compile else "ours"
            how = f"{1000 * times[ours]:.0f} ms against {1000 * times['Captum']:.0f} ms, "
            how += " ".join([settings[ours].precision, *settings[ours].notes])
            measure = (
                f"Captum's `Lime` ÷ ours, {many:,} samples, {'compiled' if compile else 'eager'}"
            )
            row(measure, 14 if compile else 7, times["Captum"] / times[ours], how)
            return times

        times = against_captum(False)
        how = f"{1000 * times['loop']:.0f} ms against {1000 * times['bare']:.0f} ms"
        row("The loop ÷ the bare model", 1.1, times["loop"] / times["bare"], how, at_most=True)
        for samples, goal in ((many, 0.85), (few, 0.6)):
            options = [
                "--model",
                "scripts.benchmarks.gpu:model",
                "--device",
                "cuda",
                "--no-compile",
            ]
            options += ["--samples", str(samples), "--no-progress"]
            ours, bare, precisions = audit.rates(photos, images, options, scratch / str(samples))
            how = f"{ours:.1f} images a second, {' and '.join(precisions)}"
            row(f"An audit's rate ÷ the bare model's, {samples:,} samples", goal, ours / bare, how)
        against_captum(True)  # last, as compiling takes the longest


if __name__ == "__main__":
    main()
