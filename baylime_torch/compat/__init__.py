"""The image interface of the `lime` package: in imports, write `baylime_torch.compat` for it."""

from . import lime_image, wrappers

__all__ = ["lime_image", "wrappers"]
