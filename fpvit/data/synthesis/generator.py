"""Makes the synthetic prints of a numbered finger from a seed."""

from dataclasses import dataclass

import numpy as np

from fpvit.data.synthesis.fingers import Finger, make_finger
from fpvit.data.synthesis.impressions import Impression, make_impression, make_varied_impression

VERSION = 2  # Raise this whenever a change makes a seed give different prints.


@dataclass(frozen=True)
class Generator:
    """A generator is an endless supply of fingers, each with any number of prints.

    Attributes:
        seed: Different seeds give different fingers.
        wear: How poor the prints are, from 0 to 1. It does not change the fingers.
        varied: Whether to vary the touch, the skin and the sensor widely. It does not change the
            fingers either.
        look_alikes: Whether the two fingers of each subject share a pattern and a ridge period.
    """

    seed: int = 0
    wear: float = 0.0
    varied: bool = False
    look_alikes: bool = False

    def finger(self, number: int) -> Finger:
        """Grows the finger that has this number."""
        family = self._random(subject_of(number), 0, 1) if self.look_alikes else None
        return make_finger(self._random(number, 0), family)

    def prints(self, finger: int, impressions: int) -> list[Impression]:
        """Returns the first impressions of a finger. None depends on how many are asked for."""
        grown, make = (
            self.finger(finger),
            make_varied_impression if self.varied else make_impression,
        )
        return [make(grown, self._random(finger, k + 1), self.wear) for k in range(impressions)]

    def _random(self, *numbers: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *numbers])


def subject_of(finger: int) -> int:
    """Returns the subject of a finger in a set of look-alikes. Both are numbered from 1."""
    return (finger + 1) // 2
