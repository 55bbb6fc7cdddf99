"""scikit-image's segmenters with their parameters bound."""

import inspect
from typing import Any

from numpy.typing import NDArray
from skimage import segmentation

from ...base import limits


class SegmentationAlgorithm:
    """A function from an image to its label map: "quickshift", "slic" or "felzenszwalb".

    As in `lime`, parameters that the installed scikit-image does not know are dropped. Scripts
    rely on that for `random_seed` and `multichannel`.
    """

    def __init__(self, algo_type: str, **target_params: Any) -> None:
        limits.one_of("algo_type", algo_type, ("quickshift", "slic", "felzenszwalb"))
        self.algo_type = algo_type
        self.target_fn = getattr(segmentation, algo_type)
        self._known = list(inspect.signature(self.target_fn).parameters)
        self.target_params = {k: v for k, v in target_params.items() if k in self._known}

    def set_params(self, **params: Any) -> None:
        """Replace all parameters."""
        for name in params:
            limits.one_of("parameter", name, self._known)
        self.target_params = params

    def __call__(self, image: NDArray[Any], *_: Any) -> NDArray[Any]:
        return self.target_fn(image, **self.target_params)
