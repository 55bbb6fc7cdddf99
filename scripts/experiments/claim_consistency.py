"""Do repeated explanations agree better than LIME's, at every sample count?

python -m scripts.experiments.claim_consistency FOLDER --plot docs/images/claim_consistency.png
"""

import torch
from matplotlib.figure import Figure

from baylime_torch.evaluation.summary import mean_interval
from baylime_torch.metrics import inconsistency, kendall_w
from scripts.experiments import claims


def main() -> None:
    parser = claims.parser(__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[60, 120, 240])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    def measure(study: claims.Study, method: str, count: int) -> list[float]:
        runs = [study.weights(method, count, repeat) for repeat in range(args.repeats)]
        return [kendall_w(runs), inconsistency(runs)]

    rows = []
    for study in claims.studies(args):
        rows.append([[measure(study, m, n) for n in args.counts] for m in claims.METHODS])
    values = torch.tensor(rows)  # (photos, methods, counts, 2)
    means = values.nanmean(0)

    figure = Figure(figsize=(10.5, 3.8), layout="constrained")
    titles = "Kendall's W (higher is better)", "Inconsistency (lower is better)"
    for at, (axes, title) in enumerate(zip(figure.subplots(1, 2), titles, strict=True)):
        table = []
        for method, row in zip(claims.METHODS, means[..., at], strict=True):
            table.append([method, *(f"{value:.3f}" for value in row)])
            style = {"lime": {"ls": "--", "color": "0.4"}, "baylime": {"lw": 2.5, "color": "black"}}
            axes.plot(args.counts, row, marker=".", label=method, **style.get(method, {}))
        claims.print_table([title, *map(str, args.counts)], table)
        axes.set(title=title, xlabel="samples", xscale="log")
        axes.set_xticks(args.counts, map(str, args.counts))
        axes.minorticks_off()
    gains = (values[:, -1, :, 0] - values[:, 0, :, 0]).T
    for count, gain in zip(args.counts, gains, strict=True):
        print(
            f"{count} samples: baylime's W minus lime's is {claims.cell(*mean_interval(gain))}, "
            f"and is positive on {int((gain > 0).sum())} of {len(gain)} photos."
        )
    if args.plot:
        handles = figure.axes[0].get_legend_handles_labels()
        figure.legend(*handles, loc="outside right center", frameon=False)
        figure.savefig(args.plot)


if __name__ == "__main__":
    main()
