"""Do the weights depend less than LIME's on the kernel's width, from 0.1 to 1?

The weights that LIME converges to depend on the width too, and no faithful estimator can remove
that. So each figure is also given net of LIME's from all the masks.

python -m scripts.experiments.claim_robustness FOLDER --plot docs/images/claim_robustness.png
"""

from functools import partial

import torch
from matplotlib.figure import Figure

from baylime_torch.bayes.samples import Samples
from baylime_torch.evaluation.plots import draw_intervals
from baylime_torch.evaluation.summary import mean_interval
from baylime_torch.metrics import kernel_robustness
from scripts.experiments import claims
from scripts.experiments.recorded import lime_weights


def main() -> None:
    parser = claims.parser(__doc__)
    parser.add_argument("--calls", type=int, default=256)
    args = parser.parse_args()

    rows = []
    for study in claims.studies(args):
        case = study.case
        everything = Samples(case.masks.flatten(0, 1), case.scores.flatten(), sigmoid=True)
        fits = [partial(study.weights, method, args.calls, 0) for method in claims.METHODS]
        rows.append([kernel_robustness(fit) for fit in (*fits, partial(lime_weights, everything))])
    raw, unit = torch.tensor(rows).permute(2, 1, 0)  # (methods, photos)
    net = unit - unit[-1]

    names = [*claims.METHODS, "lime, all masks"]
    intervals = [mean_interval(row) for row in net]
    table = [
        [
            name,
            f"{r.nanmean():.4f}",
            f"{u.nanmean():.3f}",
            claims.cell(*n),
            f"{n[0] / intervals[0][0]:.2f}",
        ]
        for name, r, u, n in zip(names, raw, unit, intervals, strict=True)
    ]
    claims.print_table(["Method", "Raw", "Unit length", "Net", "Net, over LIME's"], table)
    if args.plot:
        figure = Figure(figsize=(7.5, 2.8), layout="constrained")
        axes = figure.subplots()
        title = f"Change of unit-length weights per unit of width, {args.calls} samples"
        draw_intervals(axes, dict(zip(claims.METHODS, intervals, strict=False)), title, True)
        axes.axvline(intervals[0][0] / 2, color="0.4", linestyle="--", linewidth=1)
        axes.set_xlabel("net of LIME on all masks; dashed: half of LIME's")
        figure.savefig(args.plot)


if __name__ == "__main__":
    main()
