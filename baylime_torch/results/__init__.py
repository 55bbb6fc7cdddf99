"""What was observed and fitted, and the file that keeps it. Nothing here runs a model."""
