"""Pixels: decoding, segments, fills and masking. Nothing here runs a model."""
