"""Masks, and the loop that turns them into model outputs."""
