"""Measure audits: speed beside the bare model, peak memory, and a large report.

    python -m scripts.benchmarks.audit speed PHOTOS [--images 12] [--samples 1000]
    python -m scripts.benchmarks.audit memory PHOTOS [--samples 8]
    python -m scripts.benchmarks.audit report PHOTOS [--images 10000]
    python -m scripts.benchmarks.audit scale PHOTOS [--images 100000]

Further options, such as --model and --device, go to `baylime explain`.
"""

import argparse
import contextlib
import io
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import baylime_torch as bl
from baylime_torch.audit.folder import stamp_of
from baylime_torch.audit.sources import find_images
from baylime_torch.batch.cards import picture_name
from baylime_torch.batch.site import open_shelf
from baylime_torch.cli import main as baylime
from baylime_torch.cli.options import Setup
from scripts.benchmarks.peers import best_bare
from scripts.timing import seconds

BAYLIME = [sys.executable, "-m", "baylime_torch"]


def linked(folder, files, count):
    """Fill a folder with `count` links, spread evenly over `files`."""
    folder.mkdir(parents=True)
    for number in range(count):
        file = files[number * len(files) // count]
        (folder / f"{number:05}-{file.name}").symlink_to(file)
    return str(folder)


def speed(photos, count, options, scratch):
    ours, bare, precisions = rates(photos, count or 12, options, scratch)
    print(
        f"{ours:.3f} images a second; the bare model at its best {bare:.3f}; "
        f"ratio {ours / bare:.2f}. Precision: {precisions}"
    )


def rates(photos, count, options, scratch):
    """Return the images a second of the warm command and of the bare model, and the precisions."""
    load, loaded = Setup.explainer, []

    def load_once(setup):
        loaded[:] = loaded or [load(setup)]
        return loaded[0]

    def run(folder, out):
        arguments = ["explain", folder, "--out", str(scratch / out), "--no-figures", *options]
        quiet = contextlib.redirect_stdout(io.StringIO())
        with mock.patch.object(Setup, "explainer", load_once), quiet:
            baylime(arguments, standalone_mode=False)

    run(linked(scratch / "one", photos, 1), "warm")
    [explainer] = loaded
    calls = bl.load(next((scratch / "warm").rglob("*.baylime"))).model_calls
    x = explainer.prepare(photos[0]).input
    bare = best_bare(explainer.model.net, x, explainer.runs_on, calls)
    bare_times = [seconds(partial(bare, calls))]
    ours = seconds(partial(run, linked(scratch / "photos", photos, count), "out"))
    bare_times += [seconds(partial(bare, calls)) for _ in range(2)]
    made = [bl.load(file) for file in (scratch / "out").rglob("*.baylime")]
    best = min(bare_times) / calls * sum(explanation.model_calls for explanation in made)
    precisions = Counter(explanation.settings.precision for explanation in made)
    return len(made) / ours, len(made) / best, dict(precisions)


def usage_of(command):
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status:
        sys.exit("The run failed.")
    return usage


def memory(photos, count, options, scratch):
    peaks = []
    for images in ((count or 1000) // 10, count or 1000):
        folder = linked(scratch / str(images), photos, images)
        command = [*BAYLIME, "explain", folder, "--out", f"{folder}-out", *options]
        peaks.append(usage_of(command).ru_maxrss / 1024)
    print(f"Peak memory: {peaks[0]:.0f} and {peaks[1]:.0f} MiB; ratio {peaks[1] / peaks[0]:.3f}")


def explained(photos, options, scratch):
    """Return the results of 20 photos."""
    folder = linked(scratch / "photos", photos, 20)
    explain = [*BAYLIME, "explain", folder, "--out", f"{folder}-out", "--no-figures", *options]
    subprocess.run(explain, check=True, stdout=subprocess.DEVNULL)
    return sorted(scratch.rglob("*.baylime"))


def scale(photos, count, options, scratch):
    """Make the report of ever more results in one process, with their pictures already there."""
    results = explained(photos, options, scratch)
    for images in (20, (count or 100_000) // 10, count or 100_000):
        many = Path(linked(scratch / str(images), results, images))
        shelf = open_shelf(many / "report", [], "report")
        for file in many.glob("*.baylime"):
            (shelf / f"{picture_name(file.name, stamp_of(file))}.jpg").touch()
        code = f"import baylime_torch; baylime_torch.write_report({str(many)!r})"
        usage = usage_of([sys.executable, "-c", code])
        size = (many / "report/index.html").stat().st_size
        print(
            f"{images:,}: {usage.ru_utime + usage.ru_stime:.0f} s of CPU time, peak "
            f"{usage.ru_maxrss / 1024:.0f} MiB, page {size / 1e6:.1f} MB"
        )


def report(photos, count, options, scratch):
    from playwright.sync_api import sync_playwright

    many = linked(scratch / "many", explained(photos, options, scratch), count or 10_000)
    for name in ("Build", "Rebuild"):
        took = seconds(lambda: subprocess.run([*BAYLIME, "report", many], check=True))
        print(f"{name}: {took:.1f} s")
    site = Path(many, "report")
    sizes = [sum(file.stat().st_size for file in site.glob(part)) for part in ("*.html", "*/*")]
    print(f"Page {sizes[0] / 1e6:.1f} MB, pictures {sizes[1] / 1e6:.0f} MB")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()

        def drawn(action, *arguments):
            action(*arguments)
            page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")

        for name, *step in (
            ("Open", page.goto, (site / "index.html").as_uri()),
            ("Sort", page.select_option, "#sort", "confidence -1"),
            ("Filter", page.fill, "#confidence-from", "0.5"),
            ("Search", page.fill, "#search", "12"),
        ):
            print(f"{name}: {seconds(partial(drawn, *step)):.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("measure", choices=["speed", "memory", "report", "scale"])
    parser.add_argument("photos")
    parser.add_argument("--images", type=int)
    arguments, options = parser.parse_known_args()
    measures = {
        "speed": (speed, 1000),
        "memory": (memory, 8),
        "report": (report, 32),
        "scale": (scale, 32),
    }
    measure, samples = measures[arguments.measure]
    options = ["--model", "timm:resnet18.a1_in1k", "--samples", str(samples), *options]
    photos = [item.path for item in find_images([arguments.photos])]
    with tempfile.TemporaryDirectory() as scratch:
        measure(photos, arguments.images, options, Path(scratch))


if __name__ == "__main__":
    main()
