"""Asking a model: masks, the game that scores them, and its loop."""
