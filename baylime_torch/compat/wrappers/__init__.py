"""Named as in `lime`, so that import paths carry over."""
