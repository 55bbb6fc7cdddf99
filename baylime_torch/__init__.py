"""Fast Bayesian LIME explanations of PyTorch image models.

Names are imported on first use, so that `baylime --help` does not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import metrics as metrics
    from .audit.many import explain_many as explain_many
    from .batch.comparison import compare as compare
    from .batch.patterns import find_patterns as find_patterns
    from .batch.report import write_report as write_report
    from .bayes.prior import Prior as Prior
    from .bayes.stopping import Tolerance as Tolerance
    from .bayes.stopping import TopSettled as TopSettled
    from .evaluation import evaluate as evaluate
    from .explainer import BayLime as BayLime
    from .frontends.points import explain_point as explain_point
    from .frontends.texts import explain_text as explain_text
    from .frontends.triggers import find_trigger as find_trigger
    from .games.targets import Box as Box
    from .games.targets import Contrast as Contrast
    from .games.targets import Pixels as Pixels
    from .games.targets import SimilarTo as SimilarTo
    from .games.targets import Top as Top
    from .image.decode import read_image as read_image
    from .models.classifier import Classifier as Classifier
    from .models.zoo import load_classifier as load_classifier
    from .results.drawable import plot_together as plot_together
    from .results.explanation import Explanation as Explanation
    from .results.explanation import load as load

_HOMES = {
    "BayLime": "explainer",
    "Box": "games.targets",
    "Classifier": "models.classifier",
    "Contrast": "games.targets",
    "Explanation": "results.explanation",
    "Pixels": "games.targets",
    "Prior": "bayes.prior",
    "SimilarTo": "games.targets",
    "Tolerance": "bayes.stopping",
    "Top": "games.targets",
    "TopSettled": "bayes.stopping",
    "compare": "batch.comparison",
    "evaluate": "evaluation",
    "explain_many": "audit.many",
    "explain_point": "frontends.points",
    "explain_text": "frontends.texts",
    "find_patterns": "batch.patterns",
    "find_trigger": "frontends.triggers",
    "load": "results.explanation",
    "load_classifier": "models.zoo",
    "plot_together": "results.drawable",
    "read_image": "image.decode",
    "write_report": "batch.report",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name == "metrics":
        return importlib.import_module(".metrics", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
