"""A model's results on labelled prints, with all that it takes to look into them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Bool, Float

from fpvit.evaluation.systems import Result
from fpvit.matching.scores import cosine_scores


@dataclass(frozen=True, kw_only=True)
class Exploration(Result):
    """The rows are the usable prints. The error rates count those that failed too."""

    names: list[str] = field(repr=False)
    fingers: list[str] = field(repr=False)
    embeddings: Float[np.ndarray, "prints width"] = field(repr=False)
    image_of: Callable[[int], np.ndarray] = field(repr=False)  # The canvas of a row.

    @property
    def scores(self) -> Float[np.ndarray, "prints prints"]:
        return np.asarray(cosine_scores(self.embeddings, self.embeddings))

    @property
    def same_finger(self) -> Bool[np.ndarray, "prints prints"]:
        labels = np.unique(self.fingers, return_inverse=True)[1]
        return labels[:, None] == labels
