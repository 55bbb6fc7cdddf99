"""Time a photo from file to figure, cold and warm, and measure peak memory.

python -m scripts.benchmarks.latency [PHOTO] [--model SPEC] [--memory]
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import baylime_torch as bl
from baylime_torch.base import defaults
from baylime_torch.cli.options import example_photo
from scripts.timing import seconds


def latency(photo, spec, out):
    command = [sys.executable, "-m", "baylime_torch"]
    cold = [*command, "explain", str(photo), "--model", spec, "--out", str(out / "cold")]
    for name, words in (("--help", [*command, "--help"]), ("cold, command line", cold)):
        took = seconds(lambda words=words: subprocess.run(words, check=True, capture_output=True))
        print(f"{name}: {took:.2f} s")
    explainer = bl.BayLime(bl.load_classifier(spec), progress=False)
    explainer.explain(photo, n_samples=16).plot(out / "figure.png")
    made = []
    stages = {
        "decode, segment and fill": lambda: explainer.prepare(photo),
        "model, with its check and the prior": lambda: explainer.record(made[0])[0],
        "fit": lambda: bl.Explanation.fit(made[1]),
        "figure": lambda: made[2].plot(out / "figure.png"),
        "file": lambda: made[2].save(out / "result.baylime"),
    }
    times = {name: seconds(lambda f=stage: made.append(f())) for name, stage in stages.items()}
    print(f"warm, Python: {sum(times.values()):.2f} s")
    for name, took in times.items():
        print(f"  {name}: {took * 1000:.0f} ms")


def memory(photo, spec):
    """A peak never falls, so the second figure is that of both runs."""
    explainer = bl.BayLime(bl.load_classifier(spec), prior=None, progress=False)
    peaks = []
    for count in (1000, 10_000):
        explainer.explain(photo, n_samples=count)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10)
        gpu = torch.cuda.max_memory_allocated() / 2**20
        print(f"{count} samples: peak {peaks[-1]:.0f} MiB on the host, {gpu:.0f} MiB on the GPU")
    print(f"ratio on the host: {peaks[1] / peaks[0]:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo", nargs="?", default=example_photo())
    parser.add_argument("--model", default=defaults.MODEL)
    parser.add_argument("--memory", action="store_true", help="measure memory, not time")
    arguments = parser.parse_args()
    if arguments.memory:
        memory(arguments.photo, arguments.model)
    else:
        with tempfile.TemporaryDirectory() as out:
            latency(arguments.photo, arguments.model, Path(out))


if __name__ == "__main__":
    main()
