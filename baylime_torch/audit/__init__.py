"""Explaining many images: finding them, keeping the model busy, and resuming."""
