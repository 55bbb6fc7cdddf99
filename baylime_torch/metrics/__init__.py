"""Measures of explanations, for an `Explanation`, a weight per segment or any heat map."""

from .localisation import Localisation, localisation

__all__ = ["Localisation", "localisation"]
