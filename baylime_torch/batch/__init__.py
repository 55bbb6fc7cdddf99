"""Audits: finding many images, explaining them, and reporting on the results."""
