"""Comparing explainers on one model and its images."""

from .run import evaluate
from .summary import Evaluation, Row, Standing

__all__ = ["Evaluation", "Row", "Standing", "evaluate"]
