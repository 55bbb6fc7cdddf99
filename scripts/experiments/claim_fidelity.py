"""Is BayLIME at few model calls as faithful as lime, KernelSHAP and Grad-CAM at many?

python -m scripts.experiments.claim_fidelity PHOTOS --plot docs/images/claim_fidelity.png
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from lime.lime_image import LimeImageExplainer
from matplotlib.figure import Figure

import baylime_torch as bl
from baylime_torch.audit.sources import find_images
from baylime_torch.base.files import write_atomically
from baylime_torch.evaluation.peers import PEERS, Job
from baylime_torch.evaluation.plots import draw_intervals
from baylime_torch.evaluation.summary import mean_interval
from baylime_torch.metrics import fidelity
from baylime_torch.metrics.removals import Removals
from scripts.experiments import claims

# The fills that deletion ends in and that insertion starts from.
REMOVALS = {"black, blur": ("black", "blur"), "gray": ("gray", "gray"), "mean": ("mean", "mean")}
RIVALS = ("lime", "kernel_shap", "gradcam")


def shipped_lime(job: Job) -> tuple[torch.Tensor, np.ndarray]:
    """Return the weights and the segments of `lime` at its defaults: quickshift and mean fill."""
    image, game = job.game.image, job.game.fastest
    matrix, black = (t.to(game.forward.device) for t in (image.colours.matrix, image.colours.black))
    game = replace(game, render=lambda photos: (photos / 255 @ matrix.T + black).movedim(-1, 1))

    def predict(photos):
        return game(torch.from_numpy(photos).float()).sigmoid().numpy()

    result = LimeImageExplainer(random_state=job.seed).explain_instance(
        image.photo.numpy(), predict, (0,), top_labels=None, num_samples=job.budget, batch_size=40
    )
    return torch.tensor([w for _, w in sorted(result.local_exp[0])]).double(), result.segments


def areas(explainer, image, name: str, budget: int, seed: int) -> dict:
    """Return one method's areas, by [removal, [deletion, insertion], [by steps, by pixels]]."""
    with explainer.playing(image) as game:
        torch.manual_seed(seed)
        job, before = Job(explainer, Removals(game, "probability"), budget, seed), game.ledger.calls
        if name == "lime":
            weights, segments = shipped_lime(job)
            image = explainer.prepare(image, segments=segments)
        else:
            weights = PEERS[name](job)
        calls = game.ledger.calls - before + getattr(weights, "model_calls", 0)
        weights = getattr(weights, "weights", weights)
    with explainer.playing(image) as game:
        model = Removals(game, "probability")
        curves = [
            [
                fidelity.deletion(model, weights, fill=end),
                fidelity.insertion(model, weights, fill=start),
            ]
            for end, start in REMOVALS.values()
        ]
    table = [[[curve.area, curve.area_by_pixels] for curve in pair] for pair in curves]
    return {"areas": table, "calls": calls, "segments": len(weights)}


def report(results: dict[str, list[dict]], plot: Path | None) -> None:
    """Print the areas, and insertion minus deletion with BayLIME's paired lead over each peer."""
    tables = {name: np.array([row["areas"] for row in rows]) for name, rows in results.items()}
    gaps = {name: table[:, :, 1] - table[:, :, 0] for name, table in tables.items()}
    rows = [
        [
            name,
            *(
                f"{np.median([row[key] for row in results[name]]):.0f}"
                for key in ("calls", "segments")
            ),
        ]
        + [f"{d:.3f} / {i:.3f}" for d, i in table[..., 0].mean(0)]
        for name, table in tables.items()
    ]
    claims.print_table(["Deletion / insertion", "Calls", "Segments", *REMOVALS], rows)
    figure = Figure(figsize=(9.5, 3.6), layout="constrained")
    grid = figure.subplots(2, len(REMOVALS), sharex=True, sharey=True)
    for axis, unit in enumerate(("by steps", "by pixels")):
        ours = gaps["baylime"][..., axis]
        leads = {n: [mean_interval(d) for d in (ours - gaps[n][..., axis]).T] for n in RIVALS}
        rows = [["baylime", *(f"{gap:.3f}" for gap in ours.mean(0))]]
        rows += [[f"its lead over {n}", *(claims.cell(*d) for d in leads[n])] for n in RIVALS]
        claims.print_table([f"Insertion minus deletion, {unit}", *REMOVALS], rows)
        for at, removal in enumerate(REMOVALS):
            draw_intervals(grid[axis, at], {n: leads[n][at] for n in RIVALS}, f"{removal}; {unit}")
    if plot:
        figure.suptitle("BayLIME's lead in insertion minus deletion, with 95% paired intervals")
        figure.savefig(plot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--model", default="timm:resnet18.a1_in1k")
    parser.add_argument("--photos", type=int, default=24, help="how many, from the first")
    parser.add_argument("--calls", type=int, default=256)
    parser.add_argument("--peer-calls", type=int, default=1000)
    parser.add_argument("--segments", help="of BayLIME alone, as in `baylime explain`")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, help="a file that keeps the peers' results")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()

    explainer = bl.BayLime(bl.load_classifier(args.model), progress=False)
    cache = json.loads(args.cache.read_text()) if args.cache and args.cache.exists() else {}
    results = {name: [] for name in ("baylime", *RIVALS)}
    for item in find_images([args.folder])[: args.photos]:
        image = explainer.prepare(item.path)
        for name in RIVALS:
            key = f"{args.model} {image.digest()} {name} {args.peer_calls} {args.seed}"
            if key not in cache:
                cache[key] = areas(explainer, image, name, args.peer_calls, args.seed)
                if args.cache:
                    write_atomically(args.cache, json.dumps(cache).encode())
            results[name].append(cache[key])
        image = explainer.prepare(image, segments=args.segments)
        results["baylime"].append(areas(explainer, image, "baylime", args.calls, args.seed))
    report(results, args.plot)


if __name__ == "__main__":
    main()
