"""Moves a gallery to another model, by enrolling its images again under the same ids.

An image is recognised by what it shows and never by its name, since two people's files are often
both called 1.png. The new gallery has another name until it is whole, and the old one is only read.
"""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np

from fpvit.errors import InputError
from fpvit.files.storage import StrPath, local_path
from fpvit.gallery.describe_gallery import model_in
from fpvit.gallery.enrolment import PRINTS_A_COMMIT, digest_of, entry_of, touch_private
from fpvit.gallery.removal import remove
from fpvit.gallery.store import transaction
from fpvit.inference.extraction import extract
from fpvit.inference.loading import Loaded, files_of, load_ready, on_devices
from fpvit.inputs.fingerprints import Prints, each_source
from fpvit.inputs.keywords import PrintOptions, takes_options
from fpvit.inputs.sources import Source, settled
from fpvit.terminal import progress

_UNFINISHED = ".unfinished"
# The rounding of a template stays above this cosine, and a second impression far below it.
_SAME_IMAGE = 0.9995
_BLOCK = 999
_NOT_FOUND = "none of the images is this print"


@dataclass(frozen=True)
class Reenrolment:
    """This is the result of moving a gallery to another model. It is true only if that finished.

    Attributes:
        moved: The number of prints in the new gallery.
        missing: The "id", the "name" and the "reason" of each print that it lacks.
        finished: Whether the new gallery has taken its name and is ready for use.
    """

    moved: int
    missing: list[dict[str, str]]
    finished: bool

    def __bool__(self) -> bool:
        return self.finished


class _Print(NamedTuple):
    """This identifies an enrolled print in both galleries, since the new one keeps its digest."""

    id: str
    digest: bytes


class _Row(NamedTuple):
    key: int
    name: str


@takes_options
def reenroll(
    gallery: StrPath,
    prints: Prints,
    out: StrPath,
    model: StrPath | None = None,
    *,
    allow_missing: bool = False,
    workers: int | None = None,
    **options: Unpack[PrintOptions],
) -> Reenrolment:
    """Makes a new gallery with the ids and prints of an old one, for another model.

    The work is kept in OUT.unfinished, so a second call goes on where the first one stopped.

    Args:
        gallery: The old gallery, which is not changed.
        prints: Images or folders, among which are those that were enrolled. Others are passed over.
        out: The new gallery. It must not exist yet.
        model: The new model, as for `load`.
        allow_missing: Whether to finish even if some prints cannot be moved.
        workers: The number of processes, as for `load`.

    Returns:
        How many prints were moved, which are missing, and whether the new gallery is finished.
    """
    old, out = local_path(gallery), local_path(out)
    if out.exists():
        raise InputError(f"{out} exists already. Choose another --out, or delete it.")
    listed, sources = _listing(old), list(map(settled, each_source(prints, options)))
    loaded = on_devices(load_ready(model))
    new = _begun(out.with_name(out.name + _UNFINISHED), loaded)
    _erase_removed(new, listed)
    images = _images_of(old, listed, set(_listing(new)), sources, workers)
    failures = _enrol(new, loaded, images, listed, workers)
    listed = _listing(old)  # Other processes may have enrolled or removed prints meanwhile.
    _erase_removed(new, listed)
    moved = _listing(new)
    missing = [
        {"id": one.id, "name": row.name, "reason": failures.get(one, _NOT_FOUND)}
        for one, row in listed.items()
        if one not in moved
    ]
    if finished := allow_missing or not missing:
        new.rename(out)
    return Reenrolment(len(moved), missing, finished)


def _listing(gallery: Path) -> dict[_Print, _Row]:
    with transaction(gallery) as store:
        store.state()
        return {_Print(at.id, digest): _Row(key, at.name) for key, at, digest in store.listing()}


def _begun(new: Path, model: Loaded) -> Path:
    """Makes the unfinished gallery, or checks the model of one that an earlier call left."""
    touch_private(new)
    with transaction(new, write=True) as store:
        if store.is_new:
            store.create(files_of(model))
            return new
    if (earlier := model_in(new).identity) != model.identity:
        raise InputError(
            f"{new} was begun with the model {earlier}, and not {model.identity}. Give that "
            "--model, or delete the file."
        )
    return new


def _erase_removed(new: Path, listed: dict[_Print, _Row]) -> None:
    """Keeps a person who was removed from the old gallery from coming back in the new one."""
    if ids := {one.id for one in _listing(new) if one not in listed}:
        remove(new, ids)


def _images_of(
    old: Path,
    listed: dict[_Print, _Row],
    moved: set[_Print],
    sources: list[Source],
    workers: int | None,
) -> dict[_Print, Source]:
    """Finds the image of each print that has not been moved yet.

    Most have the digest of their file. One that was enrolled as a template, as an array or with
    other options does not, and is recognised by its embedding under the old model.
    """
    by_digest = {digest_of(one): one for one in progress("read", len(sources), "print", sources)}
    waiting = [one for one in listed if one not in moved]
    found = {one: by_digest[one.digest] for one in waiting if one.digest in by_digest}
    if unknown := {listed[one].key: one for one in waiting if one not in found}:
        digests = {one.digest for one in listed}
        # An image that one id has as a file, another may have as a template. Those come last.
        for is_listed in (False, True):
            tried = [one for digest, one in by_digest.items() if (digest in digests) == is_listed]
            for key, source in _recognised(old, list(unknown), tried, workers).items():
                found[unknown.pop(key)] = source
    return found


def _recognised(
    old: Path, keys: list[int], sources: list[Source], workers: int | None
) -> dict[int, Source]:
    """Returns the source that gives the stored embedding of each key, where there is one."""
    if not keys or not sources:
        return {}
    with transaction(old) as store:
        blocks = [store.entries(keys[at : at + _BLOCK]) for at in range(0, len(keys), _BLOCK)]
    keys = [key for block in blocks for key in block[0]]
    stored = np.concatenate([block[2] for block in blocks])
    best, found = np.full(len(keys), _SAME_IMAGE), {}
    outcomes = extract(on_devices(model_in(old)), sources, workers=workers, label="recognise")
    for source, outcome in zip(sources, outcomes, strict=True):
        if outcome.product:
            cosines = stored @ outcome.product.embedding
            for index in np.flatnonzero(cosines > best):
                best[index], found[keys[index]] = cosines[index], source
    return found


def _enrol(
    new: Path,
    model: Loaded,
    images: dict[_Print, Source],
    listed: dict[_Print, _Row],
    workers: int | None,
) -> dict[_Print, str]:
    """Stores the prints in the new gallery, and returns the reason for each that failed."""
    sources = [replace(source, name=listed[one].name) for one, source in images.items()]
    outcomes = zip(images, extract(model, sources, workers=workers, label="enroll"), strict=True)
    failures: dict[_Print, str] = {}
    while batch := list(itertools.islice(outcomes, PRINTS_A_COMMIT)):
        failures |= {one: outcome.failure for one, outcome in batch if outcome.failure}
        with transaction(new, write=True) as store:
            store.add(
                entry_of(outcome.product, *one)
                for one, outcome in batch
                if outcome.product and one.digest not in store.digests(one.id)
            )
    return failures
