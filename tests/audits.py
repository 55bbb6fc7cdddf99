"""Folders of pictures, models that misbehave on request, and ways to run the command on them."""

import csv
import os
import signal
import subprocess
import sys
from pathlib import Path

import torch
import toys
from click.testing import CliRunner

import baylime_torch as bl
from baylime_torch.cli import main

QUICK = ("--model", "audits:model", "--samples", "32", "--segments", "grid:16", "--prior", "none")
MODULE = ("-m", "baylime_torch", "explain", *QUICK)


class Detector(toys.RedDetector):
    """Gives NaN for a white picture. SIGNAL=NAME:N sends itself that signal at its Nth call."""

    calls = 0

    def forward(self, x):
        Detector.calls += 1
        name, _, at = os.environ.get("SIGNAL", "").partition(":")
        if name and Detector.calls == int(at):
            # A test run in the background inherits an ignored Ctrl-C.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            os.kill(os.getpid(), signal.Signals[name])
        return super().forward(x) + torch.where(x.amin((1, 2, 3)) > 0.99, torch.nan, 0)[:, None]


def model():
    """A factory that BIAS, SCALE and OPAQUE in the environment change behind the options' back."""
    net = Detector()
    net.fc.bias.data[1] += float(os.environ.get("BIAS", 0))
    scale, shift = float(os.environ.get("SCALE", 1)), float(os.environ.get("OPAQUE", 0))
    return bl.Classifier(
        (lambda x: net(x) + torch.tensor([0, shift], device=x.device)) if shift else net,
        preprocess=lambda image: toys.tensor(image) * scale,
        labels=["plain", "red"],
    )


def save_pictures(*names):
    """Write pictures whose red cell is their position among `names`."""
    for at, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        toys.picture(at % 16, seed=at).save(name, "PNG")


def numbered(count, folder="photos"):
    names = [f"{folder}/{number:02}.png" for number in range(count)]
    save_pictures(*names)
    return names


def baylime(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def explain(*arguments):
    return baylime("explain", *QUICK, "--no-figures", *arguments)


def launch(*arguments, **variables):
    """Start Python with this folder's modules at hand."""
    paths = os.pathsep.join(map(str, Path(__file__).parents[:2]))
    env = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([sys.executable, *arguments], env=env | variables, text=True, **pipes)


def results(folder):
    """The bytes of each result, by its image's name."""
    files = Path(folder).rglob("*.baylime")
    return {f.relative_to(folder).with_suffix("").as_posix(): f.read_bytes() for f in files}


def summary(folder="out", *options):
    """The rows of the folder's summary, made anew."""
    assert baylime("report", folder, *options).exit_code == 0
    return table(Path(folder, "report/summary.csv"))


def table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def cells_audit(folder, red, green, bias=-2, opaque=False, segments="grid:16"):
    """Save the explanations of 12 pictures, for a model to whose log-odds each cell adds so much.

    All have a green cell at the bottom right, and the first six a red cell that moves. The first
    two are truly misses, and the others hits.
    """
    net = toys.RedDetector()
    net.conv.weight.data[1], net.conv.bias.data[1] = torch.tensor([-1, 1, -1]).view(3, 1, 1), -0.5
    net.fc.weight.data[1], net.fc.bias.data[1] = 32 * torch.tensor([red, green]), bias
    weights = [part.detach().double().numpy() for part in (net.fc.weight[1], net.fc.bias[1])]

    def query(x):
        x = x.numpy(force=True)
        shown = (2 * x[:, :2] - x.sum(1, keepdims=True) - 0.5).clip(0).mean((2, 3))
        return torch.tensor(shown @ weights[0] + weights[1])[:, None] * torch.tensor([0, 1])

    pictures = [toys.tensor(toys.picture(2 * n if n < 6 else -1, seed=n)) for n in range(12)]
    for picture in pictures:
        picture[:, 24:, 24:] = torch.tensor([0.0, 1, 0]).view(3, 1, 1)
    model = bl.Classifier(query if opaque else net, labels=["miss", "hit"], returns="logits")
    explainer = bl.BayLime(model, prior=None, fill="black", device="cpu", progress=False)
    labelled = [(picture, int(n > 1)) for n, picture in enumerate(pictures)]
    for outcome in bl.explain_many(explainer, labelled, segments=segments, n_samples=64):
        outcome.explanation.save(f"{folder}/{outcome.index:02}.baylime")
        if outcome.contrast:
            outcome.contrast.save(f"{folder}/{outcome.index:02}-why.baylime")


def written(folder):
    """For each result, what changes if it is written again."""
    return {f: (f.stat().st_ino, f.stat().st_mtime_ns) for f in Path(folder).rglob("*.baylime")}
