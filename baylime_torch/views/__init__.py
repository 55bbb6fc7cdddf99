"""Showing explanations: text, figures and pages."""
