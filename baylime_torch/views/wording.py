"""An explanation as plain text."""

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..results.explanation import Explanation

UNITS = {"probability": "probability", "log_odds": "log-odds", "value": "value"}
_STOPS = {
    "top_settled": "; stopped as the top segments settled",
    "tolerance": "; stopped at the tolerance",
    "cap": "; stopped at the cap, before the rule was met",
}


def headline(explanation: "Explanation") -> str:
    """Return the class and the model's prediction for it."""
    name = "".join(c if c.isprintable() else " " for c in explanation.label)
    name = name if len(name) <= 48 else f"{name[:47]}…"
    kind = "value" if explanation.settings.output == "value" else "probability"
    return f"{name}: {kind} {explanation.prediction:.3g}"


def fit_line(explanation: "Explanation") -> str:
    """Return how the fit was made and how good it is."""
    r2 = "undefined" if math.isnan(explanation.r2) else f"{explanation.r2:.2f}"
    trust = "".join(f", trust in {name} {z:.1f}" for name, z in explanation.trust.items())
    return (
        f"{len(explanation.partition)} segments, {explanation.settings.n_samples} samples, "
        f"held-out R² {r2}{trust}{_STOPS.get(explanation.settings.stopped, '')}"
    )


def summary(explanation: "Explanation", top: int = 5) -> str:
    """Return the headline, the fit and a table of the top segments."""
    lines = [
        headline(explanation),
        fit_line(explanation),
        f"segment {'weight':>10} {'95% interval':>23}  P(weight > 0)",
    ]
    rows = explanation.top(top)
    largest = max((abs(w.weight) for w in rows), default=0)
    style = "+.4f" if 0.005 <= largest < 1000 or largest == 0 else "+.2e"
    for w in rows:
        interval = f"{w.low:{style}} to {w.high:{style}}"
        lines.append(
            f"{w.segment:>7} {format(w.weight, style):>10} {interval:>23}"
            f"  {w.probability_positive:>13.2f}"
        )
    return "\n".join(lines)
