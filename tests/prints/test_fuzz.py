"""Any input to one of our parsers gives a result or an InputError, quickly and in little memory.

FPVIT_FUZZ_ROUNDS sets a larger number of inputs for each sample.
"""

import os
import re
import time
import tracemalloc

import numpy as np
import pytest

from fpvit.base.errors import InputError
from fpvit.prints.files import prints_in, read_print
from fpvit.prints.minutiae import Minutiae
from fpvit.prints.minutiae_files import FORMATS, read_alone, read_enclosed
from tests import containers as write

ROUNDS = int(os.environ.get("FPVIT_FUZZ_ROUNDS", 150))
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8), np.uint8)
POINTS = Minutiae.from_array([[4, 3, 1, 1, 0.5], [2, 5, 4, 2, 0.9]])
OUTLINES = {21: [[2, 0, 4, 0, 6], [3, 4, 8, 0, 6]], 25: [[2, 3, 0, 0, 4, 0, 2, 6]]}
PRINTS = {
    "type 4": write.transaction(write.type_4(PIXELS, 1), write.type_4(PIXELS, 2), sent="19.69"),
    "type 14": write.transaction(write.type_14(PIXELS, 13, compressed=False, more=OUTLINES)),
    "iso 2005": write.iso_2005([(1, PIXELS.tobytes())] * 2, (8, 6)),
    "iso packed": write.iso_2005([(1, PIXELS.tobytes()[:30])], (8, 6), bits=5, compression=1),
    "iso 2011": write.iso_2011(
        [(15, write.encoded(PIXELS), {1: [(0, 0), (4, 6)], 6: [(4, 0), (8, 0), (6, 6)]})], (8, 6)
    ),
    "raw": PIXELS.tobytes(),
}
MINUTIAE = {
    "a.xyt": b"x y theta q\n4 3 270 50\n2,5,10,90\n",
    "a.mnt": b"print\n1 8 6\n4 3 -1.57 0.5\n",
    "a.min": b"1 Minutiae Detected\n 0 : 4,  3 :  0 : 0.500 :BIF : DIS\n",
    "2005.iso": FORMATS["iso"].encode(POINTS, (8, 6), (500, 500)),
    "2011.iso": write.iso_minutiae_2011([1, 2], certified=True),
    "2009.ansi": write.ansi_2009([1, 2]),
    "a.an2": write.transaction(
        write.tagged(9, {128: 8, 129: 6, 130: 2, 131: 197, 132: 197, 134: 1, 137: [[1] * 6] * 2}),
        write.tagged(9, {300: [[9, 9, 1, 1]], 302: 2, 331: [[10, 10, 90, "E"]] * 2}, 2),
        write.tagged(9, {6: 3, 10: 1, 12: [[1, "00100010090", 2, "A"]]}, 3),
        write.type_14(PIXELS, 1, compressed=False),
    ),
}
WORDS = [
    b"\0",
    b"\xff",
    b"\x7f\xff\xff\xff",
    bytes(4),
    b"\x1c",
    b"\x1d",
    b"\x1e",
    b"\x1f",
    b"-",
    b"9",
]


def mutants(sample):
    """Yields the sample with bits flipped, fields overwritten, and parts cut out or repeated."""
    rng = np.random.default_rng(len(sample))
    for _ in range(ROUNDS):
        data = bytearray(sample)
        for kind in rng.choice(6, rng.integers(1, 4), p=[0.35, 0.3, 0.2, 0.05, 0.05, 0.05]):
            at, length = rng.integers(len(data)), rng.integers(1, 20)
            if kind == 0:
                data[at] ^= 1 << rng.integers(8)
            elif kind == 1:
                word = WORDS[rng.integers(len(WORDS))]
                data[at : at + len(word)] = word
            elif kind == 2 and (digits := [found.start() for found in re.finditer(rb"\d", data)]):
                data[rng.choice(digits)] = rng.choice(list(b"0123456789-"))
            elif kind == 3:
                del data[at + 1 : at + 1 + length]
            elif kind == 4:
                data[at:at] = data[at : at + length] * rng.choice([1, 500])
            elif kind == 5:
                del data[at + 1 :]
        yield bytes(data)


def assert_survives(read, sample):
    read(sample)
    results = 0
    tracemalloc.start()
    try:
        for data in mutants(sample):
            start = time.process_time()
            try:
                read(data)
                results += 1
            except InputError as error:
                assert len(str(error)) < 500
            assert time.process_time() - start < 2, data
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()
    assert 0 < results < ROUNDS


@pytest.mark.parametrize("name", PRINTS)
def test_damaged_prints(name):
    def read(data, size=(8, 6) if name == "raw" else None):
        for label in prints_in(data, size):
            grey = read_print(data, label, size).grey
            assert grey.size and grey.min() >= 0 and grey.max() <= 1

    assert_survives(read, PRINTS[name])


@pytest.mark.parametrize("name", MINUTIAE)
def test_damaged_minutiae(name):
    def read(data):
        assert np.isfinite(read_alone(data, name, None, None, position=1).to_array()).all()
        if name == "a.an2":
            read_enclosed(data, "right-thumb", (8, 6), (500, 500))

    assert_survives(read, MINUTIAE[name])


@pytest.mark.parametrize("name", ["a.xyt", "a.mnt", "a.min"])
@pytest.mark.parametrize("filler", [b"9", b" ", b"9" * 990 + b"x\n"], ids=len)
def test_long_runs_in_text_are_refused_quickly(name, filler):
    start = time.process_time()
    with pytest.raises(InputError):
        read_alone(b"1" + filler * (1_000_000 // len(filler)) + b"x", name, None, None)
    assert time.process_time() - start < 2
