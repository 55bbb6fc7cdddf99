"""What explanations of points and of texts share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..base.files import PathLike
from ..bayes.posterior import Posterior
from ..bayes.prior import Prior
from ..results.weights import Weighted
from ..views.values import Finding, Neighbourhood
from ..views.wording import summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class FeatureExplanation(Weighted):
    """A weight with its uncertainty for each named feature. It is frozen and holds no model.

    Attributes:
        posterior: Over the weights.
        names: Of the features. A `Weight`'s `segment` is a position in these.
        label: The explained class's name.
        output: What the weights explain: "probability", "log_odds", "value" or "vote".
        prediction: That output for the explained input itself.
        n_samples: How many samples were fitted.
        reading: How the model's output was read, in words.
    """

    posterior: Posterior
    names: tuple[str, ...]
    label: str
    output: str
    prediction: float
    n_samples: int
    reading: str

    def plot(self, path: PathLike | None = None, *, top: int = 8, show: bool = False) -> "Figure":
        """Return a figure of the top weights with their intervals, as `Explanation.plot` does."""
        from ..views import figures, named

        return figures.deliver(named.draw(self._finding(), self._near(), top), path, show)

    def __repr__(self) -> str:
        return summary(self._finding(), 8)

    def _finding(self) -> Finding:
        asked = self.label, self.output, self.output, self.prediction, self.n_samples
        return Finding(
            *asked,
            self.posterior,
            self.top(len(self.names)),
            dict(enumerate(self.names)),
            notes=(self.reading,),
        )

    def _near(self) -> Neighbourhood | None:
        return None


def check_prior(prior: object, count: int, what: str) -> None:
    """Refuse anything but None or a `Prior` with `count` means."""
    if prior is not None and not (isinstance(prior, Prior) and len(prior.mean) == count):
        raise ValueError(f"prior must be None or a Prior with a mean for each of {count} {what}.")
