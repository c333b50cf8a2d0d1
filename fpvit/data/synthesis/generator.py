"""Makes the synthetic prints of numbered fingers from a seed, and writes folders of them."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fpvit.base import hosts, storage
from fpvit.base.deadline import stop_if_due
from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath
from fpvit.base.terminal import progress
from fpvit.base.workers import ordered_map, worker_count
from fpvit.data.synthesis.fingers import Finger, make_finger
from fpvit.data.synthesis.impressions import Impression, make_impression, make_varied_impression
from fpvit.prints.minutiae_files import encode_xyt
from fpvit.prints.scans import PPI

VERSION = 2  # Raise this whenever a change makes a seed give different prints.

_MAX_PRINTS = 50_000_000
_MAX_IMPRESSIONS = 1000
_DOCUMENT, _KIND, _VERSION = "synthesis.json", "fpvit synthetic set", 2
_SETTINGS = ("generator", "seed", "wear", "varied", "look_alikes")


@dataclasses.dataclass(frozen=True)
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
        family = self._random(_subject_of(number), 0, 1) if self.look_alikes else None
        return make_finger(self._random(number, 0), family)

    def prints(self, finger: int, impressions: int) -> list[Impression]:
        """Returns the first impressions of a finger. None depends on how many are asked for."""
        return list(self.each_print(finger, impressions))

    def each_print(self, finger: int, impressions: int) -> Iterator[Impression]:
        """Yields those impressions, and makes each only when it is asked for."""
        grown = self.finger(finger)
        make = make_varied_impression if self.varied else make_impression
        return (make(grown, self._random(finger, k + 1), self.wear) for k in range(impressions))

    def _random(self, *numbers: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *numbers])


def synthesize(
    out: StrPath,
    *,
    fingers: int,
    impressions: int = 2,
    seed: int = 0,
    wear: float = 0.0,
    varied: bool = False,
    look_alikes: bool = False,
    truth: bool = False,
    workers: int | None = None,
    distributed: bool = False,
) -> Path:
    """Writes a folder of synthetic prints at 500 ppi, named FINGER_IMPRESSION.png.

    A print depends only on the seed, the wear, `varied`, `look_alikes` and its two numbers, so a
    second call finishes or enlarges a set. Another version of the generator refuses to.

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
        distributed: Whether the hosts of a JAX job share the work. Each must make this call.

    Returns:
        The folder of prints.
    """
    out = storage.local_path(out)
    check_set(fingers, impressions, seed, wear)
    generator = Generator(seed, wear, varied, look_alikes)
    with hosts.together(distributed), contextlib.ExitStack() as stack:
        hosts.require_alike({"the set": [settings_of(generator), fingers, impressions, truth]})
        hosts.on_writer(lambda: stack.enter_context(storage.exclusive(out)))
        hosts.on_writer(lambda: _claim(out, generator, fingers, impressions, truth))
        hosts.require_shared(out, "--out")
        own = range(1 + hosts.index(), fingers + 1, hosts.count())
        workers = max(1, min(worker_count(workers, len(own) * impressions), len(own)))
        write = functools.partial(write_finger, out.absolute(), generator, impressions, truth)
        for wrote in progress("synthesize", len(own), "finger", ordered_map(write, own, workers)):
            if wrote:
                stop_if_due()
        hosts.wait_for_all()
    return out


def check_set(fingers: int, impressions: int, seed: int, wear: float) -> None:
    """Raises `InputError` if a setting of a synthetic set is out of range."""
    if not (1 <= impressions <= _MAX_IMPRESSIONS and 1 <= fingers <= _MAX_PRINTS // impressions):
        raise InputError(
            f"Ask for 1 to {_MAX_IMPRESSIONS:,} impressions of 1 or more fingers, and for at most "
            f"{_MAX_PRINTS:,} prints."
        )
    if not 0 <= seed < 1 << 32:
        raise InputError(f"The seed must be from 0 to {(1 << 32) - 1}.")
    if not 0 <= wear <= 1:
        raise InputError("The wear must be from 0 to 1.")


def settings_of(generator: Generator) -> dict[str, Any]:
    """Returns what a set records of its generator, which is the version and the settings."""
    return {"generator": VERSION, **dataclasses.asdict(generator), "wear": float(generator.wear)}


def settings_in(folder: Path) -> dict[str, Any] | None:
    """Returns the generator's settings of a folder, or None if `synthesize` did not write it."""
    if not (folder / _DOCUMENT).is_file():
        return None
    document = _read(folder)
    return {key: document[key] for key in _SETTINGS}


def require_same_set(out: Path, earlier: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuses to add to the set in `out` with other settings or another generator's version."""
    if changes := [f"{k}={earlier.get(k)}" for k in wanted if earlier.get(k) != wanted[k]]:
        remedy = "Restore that to go on, or choose an empty folder."
        if earlier.get("generator") != wanted["generator"]:
            remedy = (
                f"This fpvit has generator {VERSION}, which makes other prints and cannot add to "
                "it. The set can still be used. Choose an empty folder."
            )
        raise InputError(f"{out} holds another synthetic set, with {', '.join(changes)}. {remedy}")


def names_of(generator: Generator, number: int) -> tuple[str, str]:
    """Returns the labels of a finger and of its subject."""
    if not generator.look_alikes:
        return f"{number:06d}", f"{number:06d}"
    subject = f"{_subject_of(number):06d}"
    return f"{subject}_{2 - number % 2}", subject


def can_write(out: Path, generator: Generator, fingers: int, impressions: int, truth: bool) -> bool:
    """Refuses a folder that holds anything but a part of this set.

    It returns False for a set that another version of the generator has finished.
    """
    if not (out / _DOCUMENT).exists():
        storage.require_empty(out, "a synthetic set")
        return True
    earlier, wanted = _read(out), settings_of(generator)
    lacks = functools.partial(lacks_files, out, generator, impressions, truth)
    is_done = earlier["generator"] != VERSION and not any(map(lacks, range(1, fingers + 1)))
    if is_done:
        wanted["generator"] = earlier["generator"]
    wanted["fingers"] = min(fingers, earlier["fingers"])
    wanted["impressions"] = min(impressions, earlier["impressions"])
    require_same_set(out, earlier, wanted)
    return not is_done


def lacks_files(
    out: Path, generator: Generator, impressions: int, truth: bool, number: int
) -> bool:
    """Tells whether any file of a finger is still to be written."""
    return not all(_images(out, generator, impressions, truth, number).values())


def write_finger(
    out: Path, generator: Generator, impressions: int, truth: bool, number: int
) -> bool:
    """Writes the missing impressions of one finger, and returns whether there were any."""
    images = _images(out, generator, impressions, truth, number)
    if all(images.values()):
        return False
    for path, made in zip(images, generator.prints(number, impressions), strict=True):
        if images[path]:
            continue
        picture = Image.fromarray(made.image)
        with storage.atomic(path) as scratch:
            picture.save(scratch, "PNG", dpi=(PPI, PPI), compress_level=1)
        if truth:
            xyt = encode_xyt(made.minutiae, picture.size, (PPI, PPI))
            storage.write_bytes(path.with_suffix(".xyt"), xyt)
    return True


def _subject_of(finger: int) -> int:
    """Returns the subject of a finger in a set of look-alikes. Both are numbered from 1."""
    return (finger + 1) // 2


def _images(
    out: Path, generator: Generator, impressions: int, truth: bool, number: int
) -> dict[Path, bool]:
    """Maps the path of each image of a finger to whether it is done."""
    name = names_of(generator, number)[0]
    paths = (out / f"{name}_{index + 1}.png" for index in range(impressions))
    return {p: p.exists() and (not truth or p.with_suffix(".xyt").exists()) for p in paths}


def _read(folder: Path) -> dict[str, Any]:
    needs = ["generator", "seed", "wear", "fingers", "impressions"]
    document = storage.read_document(folder / _DOCUMENT, _KIND, _VERSION, needs)
    if document["format_version"] > 1:
        return document
    # Format version 1 numbered the four combinations of these flags, all of the first generator.
    look_alikes, varied = divmod(document["generator"] - 1, 2)
    return document | {"generator": 1, "varied": bool(varied), "look_alikes": bool(look_alikes)}


def _claim(out: Path, generator: Generator, fingers: int, impressions: int, truth: bool) -> None:
    """Records the set's settings in `out`."""
    if can_write(out, generator, fingers, impressions, truth):
        sizes = {"fingers": fingers, "impressions": impressions}
        storage.write_document(out / _DOCUMENT, _KIND, _VERSION, settings_of(generator) | sizes)
