"""A finding as plain text."""

import math
from collections import Counter

from .values import Finding

UNITS = {"probability": "probability", "log_odds": "log-odds", "value": "value", "vote": "vote"}
_STOPS = {
    "top_settled": "; stopped as the top segments settled",
    "tolerance": "; stopped at the tolerance",
    "cap": "; stopped at the cap, before the rule was met",
}


def short(name: str, most: int = 32) -> str:
    """Return a name on one line, cut to `most` characters."""
    name = "".join(c if c.isprintable() else " " for c in name[: most + 1])
    return name if len(name) <= most else f"{name[: most - 1]}…"


def top_names(finding: Finding, top: int) -> list[str]:
    """Return the largest weights' names. One that occurs more than once gets its position."""
    counts, names = Counter(finding.names.values()), finding.names
    places = [w.segment for w in finding.ranked[:top]]
    return [short(names[at]) + f" [{at}]" * (counts[names[at]] > 1) for at in places]


def headline(finding: Finding) -> str:
    """Return what was explained, and the model's prediction for it."""
    name = "class " * finding.label.isdecimal() + short(finding.label, 48)
    return f"{name}: {UNITS[finding.quantity]} {finding.prediction:.3g}"


def fit_line(finding: Finding) -> str:
    """Return how the fit was made and how good it is."""
    fit = finding.posterior
    r2 = "undefined" if math.isnan(fit.r2) else f"{fit.r2:.2f}"
    trust = "".join(f", trust in {name} {z:.1f}" for name, z in fit.trust.items())
    return (
        f"{len(finding.names)} {finding.noun}s, {finding.n_samples} samples, "
        f"held-out R² {r2}{trust}{_STOPS.get(finding.stopped, '')}"
    )


def summary(finding: Finding, top: int = 5) -> str:
    """Return the headline, the fit and a table of the largest weights."""
    names, largest = top_names(finding, top), abs(finding.ranked[0].weight)
    width = max(map(len, [finding.noun, *names]))
    style = "+.4f" if 0.005 <= largest < 1000 or largest == 0 else "+.2e"
    lines = [f"{finding.noun:>{width}} {'weight':>10} {'95% interval':>23}  P(weight > 0)"]
    for name, w in zip(names, finding.ranked, strict=False):
        weight, interval = f"{w.weight:{style}}", f"{w.low:{style}} to {w.high:{style}}"
        lines.append(f"{name:>{width}} {weight:>10} {interval:>23}  {w.probability_positive:13.2f}")
    return "\n".join([headline(finding), fit_line(finding), *lines, *finding.notes])
