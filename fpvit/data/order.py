"""Shuffles the prints of each epoch, in the same order as Grain's `shuffle(seed).repeat()`.

Grain computes one index at a time. That takes 3 microseconds among 500,000 prints, but 60 among
400, which would limit a fine-tuning run to 16,000 prints a second. This module computes a whole
epoch of a small set with NumPy, and a batch of a large one. Stored runs resume in this order, so it
must never change.

The order comes from four rounds of the Simon cipher (https://eprint.iacr.org/2013/404) on numbers
of at least 16 bits. A number is enciphered again and again until it is the number of a print.
"""

import functools
import math

import numpy as np

_LEAST_BITS, _ROUNDS = 16, 4
_WORD = 1 << 32
_MOST_TABULATED = 1 << 18  # With more prints, the table of an epoch takes too much memory.


def shuffled(prints: int, seed: int, start: int, stop: int) -> np.ndarray:
    """Returns draws `start` to `stop - 1`. Each epoch of `prints` draws has every print once."""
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
