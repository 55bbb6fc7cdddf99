"""A finding as plain text."""

import math
from collections import Counter

from .values import Finding

UNITS = {
    "probability": "probability",
    "log_odds": "log-odds",
    "value": "value",
    "vote": "vote",
    "detection": "detection score",
    "pixels": "mean probability",
    "similarity": "cosine",
}
_MEANINGS = {
    "detection": "The detection score is the largest confidence × overlap (IoU) with the box.",
    "pixels": "The mean probability is that of the class, over the pixels of the mask.",
    "similarity": "The cosine compares the two embeddings, and is 1 where they point the same way.",
}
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


def headline(finding: Finding, most: int = 100) -> str:
    """Return what was explained, and the model's prediction for it, in at most so many letters."""
    sure = finding.quantity == "probability" and finding.prediction > 0.9995
    answer = "> 0.999" if sure else format(finding.prediction, ".3g")
    if most >= 48:
        answer = f"{UNITS[finding.quantity]} {answer}"
    name, room = "class " * finding.label.isdecimal() + finding.label, most - len(answer) - 2
    if len(name) > room and finding.sides:
        first = short(finding.sides[0], max(room // 2, room - len(finding.sides[1])) - 3)
        name = f"{first} vs {finding.sides[1]}"
    elif len(name) > room and finding.quantity == "probability":
        name = name.split(",")[0]  # the rest are synonyms
    return f"{short(name, room)}: {answer}"


def meaning(finding: Finding) -> str:
    """Return what the prediction measures, unless its name says that."""
    if finding.sides:
        a, b = map(short, finding.sides)
        return (
            f"The probability is that of {a}, if the answer must be one of the two. Positive "
            f"weights speak for {a}, and negative ones for {b}."
        )
    return _MEANINGS.get(finding.quantity, "")


def photo_title(finding: Finding) -> str:
    """Return the title of the photo, which names what is outlined on it."""
    marks = {"detection": ", and the box", "pixels": ", and the mask"}
    return "What the model saw" + marks.get(finding.quantity, "")


def smallness(finding: Finding) -> str:
    """Return a warning if the weights are negligible or all uncertain, and otherwise nothing."""
    if not finding.negligible or math.isinf(finding.moved):
        unsure = finding.ranked[0].weight and not any(w.certain for w in finding.ranked)
        return "The sign of every weight is uncertain. More samples may settle it." * bool(unsure)
    bound, unit = f"{finding.negligible_below:.2g}", UNITS[finding.unit]
    if finding.unmoved:
        return f"No mask moves the {unit} by more than {finding.moved:.2g}."
    return f"Every weight is under {bound}: on average, no segment moves the {unit} much."


def fit_line(finding: Finding) -> str:
    """Return how the fit was made and how good it is."""
    fit = finding.posterior
    r2 = "undefined" if math.isnan(fit.r2) else "below -1" if fit.r2 < -1 else f"{fit.r2:.2f}"
    trust = "".join(f", trust in {name} {z:.1f}" for name, z in fit.trust.items())
    return (
        f"{len(finding.names)} {finding.noun}s, {finding.n_samples} samples, "
        f"held-out R² {r2}{trust}{_STOPS.get(finding.stopped, '')}"
    )


def summary(finding: Finding, top: int = 5) -> str:
    """Return the headline, the fit and a table of the largest weights."""
    lines = [headline(finding), fit_line(finding), *_table(finding, top)]
    lines += [meaning(finding), smallness(finding)]
    if refit := finding.log_odds:
        lines += ['The same samples in log-odds, by refit(output="log_odds"):', *_table(refit, top)]
    return "\n".join(filter(None, [*lines, *finding.notes]))


def _table(finding: Finding, top: int) -> list[str]:
    names, largest = top_names(finding, top), abs(finding.ranked[0].weight)
    width = max(map(len, [finding.noun, *names]))
    style = "+.4f" if 0.005 <= largest < 1000 or largest == 0 else "+.2e"
    lines = [f"{finding.noun:>{width}} {'weight':>10} {'95% interval':>23}  P(weight > 0)"]
    for name, w in zip(names, finding.ranked, strict=False):
        weight, interval = f"{w.weight:{style}}", f"{w.low:{style}} to {w.high:{style}}"
        lines.append(f"{name:>{width}} {weight:>10} {interval:>23}  {w.probability_positive:13.2f}")
    return lines
