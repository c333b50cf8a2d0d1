"""Decides which prints each batch holds. A draw depends on the seed and the step alone."""

import functools
import math
import threading
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from fpvit.data.labels import renumbered

PRINTS, FINGERS, SUBJECTS = "prints", "fingers", "subjects"
DRAWS = ("auto", PRINTS, FINGERS, SUBJECTS)  # These are the values of the config key `draw_by`.

_LEAST_BITS, _ROUNDS = 16, 4
_WORD = 1 << 32
_MOST_TABULATED = 1 << 18  # With more prints, the table of an epoch takes too much memory.


class Draws:
    """Draws from one data set. Prints are numbered from 0, in the order of `fingers`.

    A unit is what one draw gives: a print, two prints of a finger, or two prints of each of two
    fingers. The units of all steps form one endless sequence.
    """

    def __init__(
        self, fingers: np.ndarray, subjects: np.ndarray, seed: int, in_pairs: bool, by: str
    ) -> None:
        """Takes the numbers of the finger and the subject of each print."""
        self._seed, self._in_pairs, self._by = seed, in_pairs, by
        self._fingers = renumbered(fingers)
        self._by_finger = np.argsort(self._fingers, kind="stable").astype(np.int32)
        self._places = np.empty_like(self._by_finger)  # This says where a print is in `_by_finger`.
        self._places[self._by_finger] = np.arange(len(fingers), dtype=np.int32)
        self._starts = np.append(0, np.cumsum(np.bincount(self._fingers))).astype(np.int32)
        if by == SUBJECTS:
            self._owners = renumbered(subjects[self._by_finger[self._starts[:-1]]])
        self._epochs = functools.lru_cache(maxsize=3)(self._shuffled_units)
        self._shuffling = threading.Lock()

    def _epoch(self, epoch: int) -> np.ndarray:
        with self._shuffling:  # Several threads reach a new epoch at once, and one shuffle will do.
            return self._epochs(epoch)

    def rows(self, start: int, stop: int, step: int) -> np.ndarray:
        """Returns the prints of units `start` to `stop - 1`, which belong to the given step."""
        if start == stop:
            return np.zeros(0, np.intp)
        rng = np.random.default_rng([self._seed, step])
        if self._by == PRINTS:
            drawn = shuffled(len(self._fingers), self._seed, start, stop)
        else:
            fingers = self._distinct_fingers(start, stop - start)
            first = self._starts[fingers]
            drawn = self._by_finger[first + rng.integers(self._starts[fingers + 1] - first)]
        if not self._in_pairs:
            return drawn
        return np.column_stack([drawn, self._mates(drawn, rng)]).ravel()

    def _mates(self, drawn: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        first = self._starts[self._fingers[drawn]]
        others = self._starts[self._fingers[drawn] + 1] - first - 1
        place = first + rng.integers(np.maximum(others, 1))
        # The draw is among the finger's other prints, so it steps over the print itself.
        return self._by_finger[place + ((place >= self._places[drawn]) & (others > 0))]

    def _distinct_fingers(self, start: int, count: int) -> np.ndarray:
        """Returns the fingers of `count` units. None comes twice unless there are too few."""
        size, width = self._epoch(0).shape
        epoch, offset = divmod(start, size)
        units = self._epoch(epoch)
        rounds, rest = divmod(count, size)
        if not rounds and offset + count <= size:
            return units[offset : offset + count].ravel()
        # The batch reaches into the next epoch, whose units may repeat fingers of this one.
        onward, chosen = self._epoch(epoch + 1), dict[int, None]()
        for unit in [*units[offset : offset + rest].tolist(), *onward[: 3 * rest].tolist()]:
            if len(chosen) < rest * width and chosen.keys().isdisjoint(unit):
                chosen |= dict.fromkeys(unit)
        chosen |= dict.fromkeys(onward[:rest].ravel().tolist())  # Lone fingers fill any gap.
        last = np.array(list(chosen)[: rest * width], np.intp)
        return np.concatenate([np.tile(units.ravel(), rounds), last])

    def _shuffled_units(self, epoch: int) -> np.ndarray:
        """Returns the units of one epoch, each as a row of fingers. No finger is in two units."""
        rng = np.random.default_rng([self._seed, epoch, 1])
        order = np.arange(len(self._starts) - 1, dtype=np.int32)
        rng.shuffle(order)
        if self._by == FINGERS:
            return order[:, None]
        order = order[np.argsort(self._owners[order], kind="stable")]
        owners = self._owners[order]
        is_last = np.append(owners[1:] != owners[:-1], True)
        is_spare = is_last & (np.bincount(owners)[owners] % 2 == 1)
        # A subject with an odd number of fingers has one spare, which joins another subject's. If
        # one spare remains, it sits this epoch out.
        order = np.concatenate([order[~is_spare], rng.permutation(order[is_spare])])
        return rng.permutation(np.resize(order, (max(1, len(order) // 2), 2)))


def apportioned(units: int, shares: Sequence[float]) -> list[int]:
    """Says how many of the first `units` draws go to each data set.

    Each set takes its share of what the sets before it leave. No count falls as `units` grows, and
    each stays within a few draws of its exact share, however long the run is.
    """
    counts, left = [], sum(map(Fraction, shares))
    for share in map(Fraction, shares):
        counts.append(units * share // left)
        units, left = units - counts[-1], left - share
    return counts


def shuffled(prints: int, seed: int, start: int, stop: int) -> np.ndarray:
    """Returns draws `start` to `stop - 1` of Grain's `range(prints).shuffle(seed).repeat()`.

    Grain computes one index at a time, which takes 5 microseconds in a large set and 70 among 400
    prints. Every host draws the whole batch, so that would hold back a pod and fine-tuning alike.
    Stored runs resume in this order, so it must never change.

    The order comes from four rounds of the Simon cipher (https://eprint.iacr.org/2013/404). A
    number is enciphered again and again until it is the number of a print.
    """
    draws = []
    for epoch in range(start // prints, (stop - 1) // prints + 1):
        first, last = max(0, start - epoch * prints), min(prints, stop - epoch * prints)
        if prints <= _MOST_TABULATED:
            draws.append(_epoch(prints, (seed + epoch) % _WORD)[first:last])
        else:
            draws.append(_walked(np.arange(first, last), prints, (seed + epoch) % _WORD))
    return np.concatenate(draws)


def _walked(numbers: np.ndarray, prints: int, seed: int) -> np.ndarray:
    """Enciphers each of the `numbers` in place, until it is the number of a print."""
    half_bits, walking = _half_bits(prints), np.arange(len(numbers))
    mask, keys = (1 << half_bits) - 1, _round_keys(seed)
    while len(walking):
        left, right = numbers[walking] >> half_bits & mask, numbers[walking] & mask
        numbers[walking] = _enciphered(left, right, half_bits, keys)
        walking = walking[numbers[walking] >= prints]
    return numbers


@functools.lru_cache(maxsize=16)
def _epoch(prints: int, seed: int) -> np.ndarray:
    """Returns the order of the prints in one epoch."""
    if prints == 1:
        return np.zeros(1, np.intp)
    half_bits = _half_bits(prints)
    halves = np.arange(1 << half_bits, dtype=np.min_scalar_type((1 << half_bits) - 1))
    onward = _enciphered(halves[:, None], halves[None, :], half_bits, _round_keys(seed)).ravel()
    order = onward.take(np.arange(prints), mode="wrap")
    onward[:prints] = np.arange(min(prints, len(onward)))  # A walk ends at the first print.
    # Walks among few prints are long. Each pass of this loop doubles the length of a stride.
    for _ in range((len(onward) // prints).bit_length() - 4):
        onward = onward.take(onward)
    while order.max() >= prints:
        order = onward.take(order)
    return order


def _half_bits(prints: int) -> int:
    return (max(_LEAST_BITS, math.ceil(math.log2(prints - 1))) + 1) // 2


def _enciphered(left: np.ndarray, right: np.ndarray, half_bits: int, keys: list[int]) -> np.ndarray:
    """Enciphers numbers that are given as their upper and their lower `half_bits` bits."""
    mask = (1 << half_bits) - 1

    def mixed(x: np.ndarray) -> np.ndarray:
        by_1, by_8, by_2 = ((x << n) | (x >> (half_bits - n)) for n in (1, 8, 2))
        return (by_1 & by_8 ^ by_2) & mask

    keys = [key & mask for key in keys]
    for first, second in zip(keys[::2], keys[1::2], strict=True):
        left = left ^ mixed(right) ^ first
        right = right ^ mixed(left) ^ second
    return left.astype(np.intp) << half_bits | right


def _round_keys(seed: int) -> list[int]:
    """Spreads a seed over four words, as the C++ standard defines `std::seed_seq`."""
    words = [0x8B8B8B8B] * _ROUNDS
    places = [(k, (k + 1) % _ROUNDS, (k + 2) % _ROUNDS) for k in range(_ROUNDS)]

    def scrambled(word: int, factor: int) -> int:
        return factor * (word ^ word >> 27) % _WORD

    for (k, p, q), added in zip(places, (1, 1 + seed, 2, 3), strict=True):
        mix = scrambled(words[k] ^ words[p] ^ words[k - 1], 1664525)
        words[k] = (mix + added) % _WORD
        words[p], words[q] = (words[p] + mix) % _WORD, (words[q] + words[k]) % _WORD
    for k, p, q in places:
        mix = scrambled((words[k] + words[p] + words[k - 1]) % _WORD, 1566083941)
        words[k] = (mix - k) % _WORD
        words[p], words[q] = words[p] ^ mix, words[q] ^ words[k]
    return words
