"""Bayesian regression on masks and outputs: tensors only, no images and no model."""
