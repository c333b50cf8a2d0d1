"""Writes a folder of synthetic prints."""

import functools
from pathlib import Path

from PIL import Image

from fpvit.deadline import stop_if_due
from fpvit.errors import InputError
from fpvit.files.storage import (
    StrPath,
    atomic,
    exclusive,
    local_path,
    read_document,
    require_empty,
    write_bytes,
    write_document,
)
from fpvit.minutiae.text_formats import encode_xyt
from fpvit.scans.resolution import PPI
from fpvit.synthesis.generator import Generator, subject_of
from fpvit.terminal import progress
from fpvit.workers import ordered_map, worker_count

MAX_FINGERS = 999_999
MAX_IMPRESSIONS = 1000
# Give a generator a new number whenever a change makes a seed give different prints.
# The keys are `varied` and `look_alikes`.
_GENERATORS = {(False, False): 1, (True, False): 2, (False, True): 3, (True, True): 4}
_DOCUMENT, _KIND, _VERSION = "synthesis.json", "fpvit synthetic set", 1


def synthesize(
    out: StrPath,
    *,
    fingers: int,
    impressions: int,
    seed: int = 0,
    wear: float = 0.0,
    varied: bool = False,
    look_alikes: bool = False,
    truth: bool = False,
    workers: int | None = None,
) -> Path:
    """Writes a folder of synthetic prints at 500 ppi, named FINGER_IMPRESSION.png.

    A print depends only on the seed, the wear, `varied`, `look_alikes` and its two numbers, so a
    second call finishes or enlarges a set.

    Args:
        out: A local folder that is new, is empty or holds a part of the same set.
        fingers: The number of different fingers.
        impressions: The number of prints of each finger.
        seed: The random seed. Different seeds give different fingers.
        wear: How poor the prints are, from 0 to 1. Values above 0 add distortion, off-centre
            contact and damaged skin, on which the minutiae extractor makes mistakes.
        varied: Whether to vary the skin and the sensor widely: dry and wet skin, creases, optical,
            capacitive, thermal and inked looks, slanted windows, residue and writing.
        look_alikes: Whether each two fingers belong to one subject, and share their pattern and
            their ridge period. The files are then named SUBJECT_POSITION_IMPRESSION.png.
        truth: Whether to write the true minutiae of each print beside it, as an .xyt file.
        workers: The number of processes. The default is as many as the cores and the job can use.

    Returns:
        The folder of prints.
    """
    out = local_path(out)
    check_set(fingers, impressions, seed, wear)
    workers = min(worker_count(workers, fingers * impressions), fingers)
    with exclusive(out):
        generator = _GENERATORS[varied, look_alikes]
        _claim(out, {"generator": generator, "seed": seed, "wear": wear}, fingers, impressions)
        source = Generator(seed, wear, varied, look_alikes)
        write = functools.partial(_write_finger, out.absolute(), source, impressions, truth)
        done = ordered_map(write, range(1, fingers + 1), workers)
        for wrote in progress("synthesize", fingers, "finger", done):
            if wrote:
                stop_if_due()
    return out


def check_set(fingers: int, impressions: int, seed: int, wear: float) -> None:
    """Raises `InputError` if a setting of a synthetic set is out of range."""
    if not (1 <= fingers <= MAX_FINGERS and 1 <= impressions <= MAX_IMPRESSIONS):
        raise InputError(
            f"Ask for 1 to {MAX_FINGERS:,} fingers and 1 to {MAX_IMPRESSIONS:,} impressions."
        )
    if not 0 <= seed < 1 << 32:
        raise InputError(f"The seed must be from 0 to {(1 << 32) - 1}.")
    if not 0 <= wear <= 1:
        raise InputError("The wear must be from 0 to 1.")


def _claim(out: Path, origin: dict[str, float], fingers: int, impressions: int) -> None:
    """Records the set's settings in `out`, and refuses a folder that holds anything else."""
    if (out / _DOCUMENT).exists():
        needs = [*origin, "fingers", "impressions"]
        earlier = read_document(out / _DOCUMENT, _KIND, _VERSION, needs)
        other_origin = any(earlier[key] != value for key, value in origin.items())
        if other_origin or earlier["fingers"] > fingers or earlier["impressions"] > impressions:
            raise InputError(
                f"{out} holds another synthetic set ({earlier['fingers']} fingers x "
                f"{earlier['impressions']}, seed {earlier['seed']}, wear {earlier['wear']}, "
                f"generator {earlier['generator']}). Choose an empty folder."
            )
    else:
        require_empty(out, "a synthetic set")
    sizes = {"fingers": fingers, "impressions": impressions}
    write_document(out / _DOCUMENT, _KIND, _VERSION, origin | sizes)


def _write_finger(
    out: Path, generator: Generator, impressions: int, truth: bool, number: int
) -> bool:
    """Writes the missing impressions of one finger, and returns whether there were any."""
    name = f"{number:06d}"
    if generator.look_alikes:
        name = f"{subject_of(number):06d}_{2 - number % 2}"
    images = [out / f"{name}_{index + 1}.png" for index in range(impressions)]
    done = [path.exists() and (not truth or path.with_suffix(".xyt").exists()) for path in images]
    if all(done):
        return False
    for path, exists, made in zip(images, done, generator.prints(number, impressions), strict=True):
        if exists:
            continue
        picture = Image.fromarray(made.image)
        with atomic(path) as scratch:
            picture.save(scratch, "PNG", dpi=(PPI, PPI), compress_level=1)
        if truth:
            xyt = encode_xyt(made.minutiae, picture.size, (PPI, PPI))
            write_bytes(path.with_suffix(".xyt"), xyt)
    return True
