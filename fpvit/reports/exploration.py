"""Holds a model's results on labelled prints, for the figures of a notebook."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Bool, Float

from fpvit.evaluation.systems import Result
from fpvit.matching.scores import cosine_scores


@dataclass(frozen=True, kw_only=True)
class Exploration(Result):
    """The result of `explore`. Its error rates also count the prints that failed.

    Attributes:
        names: The name of each usable print.
        fingers: The finger of each.
        embeddings: The unit vector of each.
        image_of: A function that returns the canvas image of a row.
        failed: The reason for each other print, by name.
    """

    names: list[str] = field(repr=False)
    fingers: list[str] = field(repr=False)
    embeddings: Float[np.ndarray, "prints width"] = field(repr=False)
    image_of: Callable[[int], np.ndarray] = field(repr=False)  # The canvas of a row.

    @property
    def scores(self) -> Float[np.ndarray, "prints prints"]:
        """The cosine of every pair of usable prints."""
        return np.asarray(cosine_scores(self.embeddings, self.embeddings))

    @property
    def same_finger(self) -> Bool[np.ndarray, "prints prints"]:
        """Whether each pair of usable prints shows one finger."""
        labels = np.unique(self.fingers, return_inverse=True)[1]
        return labels[:, None] == labels
