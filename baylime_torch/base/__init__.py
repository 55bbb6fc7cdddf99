"""Limits, defaults, files, progress bars and the wording of errors."""
