"""Time `lime`, Captum's `Lime`, the bare model at its best, and BayLime, side by side.

Every explainer gets the same segments and sample count, no prior, and a warm-up.

    python -m scripts.benchmarks.peers [--models SPEC ...] [--samples 256 1000] [--compile]
"""

import argparse
import contextlib
import copy
import io
import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from captum.attr import Lime
from torch.fx.experimental.optimization import fuse

import baylime_torch as bl
from baylime_torch.base.devices import checked_device, cpu_has_bfloat16
from baylime_torch.cli.options import example_photo
from baylime_torch.games.designs import paired_masks
from scripts.timing import best_seconds, seconds

MODELS = [
    "timm:resnet18.a1_in1k",
    "timm:resnet50.tv_in1k",
    "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k",
]


def half_of(device):
    if device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if cpu_has_bfloat16() else torch.float32


@torch.no_grad()
def run_bare(net, batch, count):
    for start in range(0, count, len(batch)):
        net(batch[: count - start])


def best_bare(net, x, device, most=1000):
    """Return a function of a call count that runs the model in its fastest eager form.

    BatchNorm is folded by torch's own pass, so that the baseline shares no code with us.
    """
    net = copy.deepcopy(net).eval()
    with contextlib.suppress(Exception):  # not every model can be traced
        net = fuse(net)
    net.to(device, half_of(device))
    last = torch.channels_last if x.ndim == 3 else torch.channels_last_3d
    sizes = (125, 250, 500, 1000) if device.type == "cuda" else (4, 8, 16, 32)
    scale = 224 * 224 / x[0].numel()
    sizes = {max(1, min(most, round(size * scale))) for size in sizes}
    options = []
    for layout, size in itertools.product((last, torch.contiguous_format), sizes):
        model = copy.deepcopy(net)
        for module in model.modules():
            if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d):
                module.to(memory_format=layout)
        batch = x.to(device, half_of(device)).expand(size, *x.shape)
        run = partial(run_bare, model, batch.clone(memory_format=layout))
        run(size)
        options.append((min(seconds(partial(run, size)) for _ in range(3)) / size, run))
    return min(options, key=lambda option: option[0])[1]


def run_lime(net, image, device, count):
    from lime import lime_image

    @torch.inference_mode()
    def predict(pictures):
        batch = torch.from_numpy(pictures).permute(0, 3, 1, 2).to(device)
        return net(batch).softmax(1).cpu().numpy()

    with contextlib.redirect_stderr(io.StringIO()):
        lime_image.LimeImageExplainer(random_state=0).explain_instance(
            np.ascontiguousarray(image.input.permute(1, 2, 0)),
            predict,
            top_labels=1,
            hide_color=0,
            num_samples=count,
            segmentation_fn=lambda _: image.segments.index.numpy(),
        )


def run_captum(half_net, image, device, target, count):
    Lime(lambda batch: half_net(batch.to(half_of(device))).float().softmax(1)).attribute(
        image.input[None].to(device),
        target=target,
        feature_mask=image.segments.index[None, None].to(device),
        n_samples=count,
        perturbations_per_eval=250 if device.type == "cuda" else 32,
    )


def loop_seconds(explainer, image, count):
    """Return the time of the sampling loop alone."""
    masks = paired_masks(count, len(image.segments), 0)
    with explainer.playing(image) as game:
        return seconds(lambda: game.scores(masks))


def compare(model, photo, device, counts, peers=("lime", "Captum"), compile=False, repeats=2):
    """Yield, for each sample count, everyone's seconds and the settings of each of our runs."""
    explainers = {"ours": bl.BayLime(model, prior=None, device=device, progress=False)}
    if compile:
        explainers["compiled"] = replace(explainers["ours"], compile=True)
    image, made = explainers["ours"].prepare(photo), {}

    def ours(name, count):
        given = {"segments": image.segments.index, "preprocessed": True}
        made[name] = explainers[name].explain(image.input, n_samples=count, **given)

    ours("ours", 16)
    half_net = copy.deepcopy(model.net).to(half_of(device))
    others = {
        "lime": partial(run_lime, model.net, image, device),
        "Captum": partial(run_captum, half_net, image, device, made["ours"].target),
    }
    others = {name: others[name] for name in peers}
    close = {"bare": best_bare(model.net, image.input, device, max(counts))}
    close |= {name: partial(ours, name) for name in explainers}
    for count in counts:
        for name, run in (others | close).items():
            run(count if device.type == "cuda" or name == "compiled" else 16)
        times = {name: seconds(partial(run, count)) for name, run in others.items()}
        best = best_seconds([partial(run, count) for run in close.values()], repeats)
        times |= dict(zip(close, best, strict=True))
        if device.type == "cuda":
            times["loop"] = min(loop_seconds(explainers["ours"], image, count) for _ in range(3))
        yield times, {name: explanation.settings for name, explanation in made.items()}


def benchmark(spec, arguments, device):
    model = bl.load_classifier(spec, device=device)
    peers = () if arguments.no_peers else ("lime", "Captum")
    options = arguments.samples, peers, arguments.compile, arguments.repeats
    for times, settings in compare(model, arguments.photo, device, *options):
        mine = [name for name in ("ours", "compiled", "loop") if name in times]
        ratios = [f"{name}/bare {times[name] / times['bare']:.2f}" for name in mine]
        ratios += [
            f"{peer}/{name} {times[peer] / times[name]:.2f}"
            for peer, name in itertools.product(peers, settings)
        ]
        columns = "  ".join(f"{name} {value:.3f}" for name, value in times.items())
        ran = settings["ours"]
        print(
            f"{spec} {ran.n_samples} {ran.precision}: {columns} | {'  '.join(ratios)}", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--samples", nargs="+", type=int, default=[256, 1000])
    parser.add_argument("--photo", default=example_photo())
    parser.add_argument("--device")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--compile", action="store_true", help="also time compile=True")
    parser.add_argument("--no-peers", action="store_true", help="time only us and the bare model")
    arguments = parser.parse_args()
    device = checked_device(arguments.device)
    print(f"Seconds on {device}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for spec in arguments.models:
        benchmark(spec, arguments, device)


if __name__ == "__main__":
    main()
