"""Measures of explanations, for an `Explanation`, a weight per segment or any heat map.

Those that need the model take `(model, image, attribution)`, where `model` is a `BayLime` or
anything that one accepts. An all-zero attribution scores NaN.
"""

from .concentration import complexity, sparseness
from .fidelity import Curve
from .localisation import Localisation, localisation
from .stability import (
    Agreement,
    Robustness,
    agreement,
    inconsistency,
    kendall_w,
    kernel_robustness,
    sensitivity,
)
from .suite import (
    auc_tp,
    comprehensiveness,
    deletion,
    faithfulness_correlation,
    infidelity,
    insertion,
    measure,
    monotonicity,
    sufficiency,
)

__all__ = [
    "Agreement",
    "Curve",
    "Localisation",
    "Robustness",
    "agreement",
    "auc_tp",
    "complexity",
    "comprehensiveness",
    "deletion",
    "faithfulness_correlation",
    "inconsistency",
    "infidelity",
    "insertion",
    "kendall_w",
    "kernel_robustness",
    "localisation",
    "measure",
    "monotonicity",
    "sensitivity",
    "sparseness",
    "sufficiency",
]
