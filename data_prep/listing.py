"""Lists labelled images as the user describes them: by a manifest, a pattern and errata."""

import functools
import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from fpvit.base.errors import InputError
from fpvit.base.storage import Stamp, absolute, any_path, is_remote, joined
from fpvit.base.text_files import Row, read_table
from fpvit.data.records import Label
from fpvit.front_ends.sources import Source
from fpvit.prints.files import CONTAINER_SUFFIXES, as_text, suffix_of, without_image_suffix
from fpvit.prints.records import as_label
from fpvit.prints.scans import MAX_PPI, MIN_PPI

# Defines the listing, which holds a data set's labelled images and its skipped files.


@dataclass(frozen=True, slots=True)
class Entry:
    """An entry is one image of a data set, together with its label."""

    source: Source
    label: Label


@dataclass
class Listing:
    """A listing holds the labelled images of a data set, and the files that were passed over."""

    layout: str
    root: Path
    entries: list[Entry] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # This maps a file to the reason.
    # This maps the name of a skipped print to the name of the copy that is kept.
    used_instead: dict[str, str] = field(default_factory=dict)
    # These are the stamps that the listing of a bucket gave, by URL.
    stamps: dict[str, Stamp] = field(default_factory=dict, repr=False)

    def add(
        self, file: str, finger: str, subject: str = "", sensor: str = "", ppi: float | None = None
    ) -> None:
        """Adds one image. `file` is relative to the root."""
        name = without_image_suffix(file)
        source = Source(name, joined(self.root, file), ppi)
        label = Label(name, as_text(finger), as_text(subject or finger), as_text(sensor))
        self.entries.append(Entry(source, label))


# Applies the user's corrections, which are a CSV file with the columns name and finger.

_log = logging.getLogger(__name__)


def apply(listing: Listing, errata: Path) -> None:
    """Relabels or excludes the prints that a CSV file lists.

    The column `name` holds a print's name or its file name. The column `finger` holds its true
    finger, or the word "exclude".
    """
    known: dict[str, list[str]] = {}
    for name in [e.label.name for e in listing.entries] + [
        *map(without_image_suffix, listing.skipped)
    ]:
        for key in {name, name.rpartition("/")[2]}:
            known.setdefault(key, []).append(name)
    subject_of = {entry.label.finger: entry.label.subject for entry in listing.entries}
    used = {entry.label.name for entry in listing.entries}

    corrections: dict[str, str | None] = {}
    for row in read_table(errata, ("name", "finger")):
        key = without_image_suffix(row["name"])
        if key not in known:
            raise row.error(f"the data has no image named '{row['name']}'.")
        meant = {listing.used_instead.get(name, name) for name in known[key]}
        names = [key] if key in used else sorted(meant & used)
        if len(names) > 1:
            raise row.error(f"'{row['name']}' could be {names[0]} or {names[1]}. Give its folder.")
        typed = row["finger"] if row["finger"] in subject_of else row.label("finger")
        finger = None if typed.lower() == "exclude" else typed
        if finger is not None and finger not in subject_of:
            raise row.error(
                f"the data has no finger '{finger}'. Write 'exclude', or a finger such as "
                f"'{min(subject_of)}'."
            )
        if not names:
            _log.warning("%s, line %d: %s is skipped anyway.", errata, row.line, row["name"])
            continue
        if corrections.setdefault(names[0], finger) != finger:
            raise row.error(f"'{row['name']}' already has another correction.")

    corrected = []
    for entry in listing.entries:
        finger = corrections.get(entry.label.name, entry.label.finger)
        if finger is None:
            listing.skipped[entry.label.name] = "excluded by the errata"
        else:
            label = replace(entry.label, finger=finger, subject=subject_of[finger])
            corrected.append(Entry(entry.source, label))
    listing.entries = corrected


# Reads a manifest, which is a CSV file that lists the images and their labels.

MANIFEST_NAMES = (
    "a CSV file with the columns path and finger, and optionally subject, sensor, ppi, minutiae"
)


def list_manifest(listing: Listing, manifest: Path) -> None:
    """Adds the images that a manifest lists to `listing`.

    Paths are relative to the manifest. If a row names a subject, its finger is identified by the
    subject's label and the finger's together.
    """
    owned: dict[str, bool] = {}
    found = []
    for row in read_table(manifest, ("path", "finger"), ("subject", "sensor", "ppi", "minutiae")):
        subject, finger, sensor = map(row.label, ("subject", "finger", "sensor"))
        if owned.setdefault(finger, bool(subject)) != bool(subject):
            raise row.error(f"finger '{finger}' has a subject on some lines and none on others.")
        finger = f"{subject}/{finger}" if subject else finger
        ppi = row.number("ppi") if row["ppi"] else None
        if ppi is not None and not MIN_PPI <= ppi <= MAX_PPI:
            raise row.error(f"ppi '{row['ppi']}' is not between {MIN_PPI} and {MAX_PPI}.")
        path, minutiae = (_path(row, column, listing.root) for column in ("path", "minutiae"))
        path, part = _split_position(row, path)
        found.append((path, part, ppi, minutiae or None, (finger, subject or finger, sensor)))

    # Images that are not all below the manifest are named from the folder that does hold them.
    top = Path(_place(str(listing.root)))
    folders = {os.path.dirname(_place(path)) for path, *_ in found}
    if not all(Path(folder).is_relative_to(top) for folder in folders):
        top = Path(os.path.commonpath(list(folders)))
    for path, part, ppi, own, labels in found:
        name = without_image_suffix(Path(os.path.relpath(_place(path), top)).as_posix())
        listing.entries.append(Entry(Source(name, path, ppi, own, part=part), Label(name, *labels)))


def _split_position(row: Row, path: str) -> tuple[str, str]:
    """Splits a path such as card.an2#right-thumb into the file and the label of one print."""
    file, _, position = path.rpartition("#")
    if suffix_of(file) not in CONTAINER_SUFFIXES or suffix_of(position) or "/" in position:
        return path, ""
    try:
        return file, as_label(position)
    except InputError as error:
        raise row.error(str(error)) from None


def _path(row: Row, column: str, root: Path) -> str:
    """Returns the full path or URL that a cell names, or empty text for an empty cell."""
    text = os.path.expanduser(row[column].replace("\\", "/"))
    if is_remote(text):
        bucket, _, name = text.removeprefix("gs://").partition("/")
        return joined(_bucket(bucket), name)
    return str(Path(text)) if os.path.isabs(text) else text and joined(root, text)


@functools.cache
def _bucket(name: str) -> Path:
    return any_path(f"gs://{name}")


def _place(path: str) -> str:
    """Returns an absolute path to name a print from, as if buckets were folders on the disk."""
    return os.path.normpath(os.path.join("/", absolute(path)))


# Takes labels from each print's name with the user's own regular expression.

PATTERN_NAMES = r"names that match --pattern, such as '(?P<subject>\d+)-(?P<finger>[LR]\d)'"
_GROUPS = {"finger", "subject", "sensor"}


def list_pattern(listing: Listing, images: Iterable[str], pattern: str) -> None:
    """Adds each image whose name matches `pattern` to `listing`, and skips the others."""
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise InputError(f"--pattern is not a regular expression: {error}.") from None
    if "finger" not in expression.groupindex or not _GROUPS.issuperset(expression.groupindex):
        raise InputError(
            "--pattern needs a group (?P<finger>...), and may name only subject and sensor besides."
        )
    for image in images:
        match = expression.search(without_image_suffix(image)) or expression.search(image)
        if not match or not match["finger"]:
            listing.skipped[image] = "its name does not match --pattern"
            continue
        subject, sensor = (match.groupdict().get(group) or "" for group in ("subject", "sensor"))
        finger = f"{subject}/{match['finger']}" if subject else match["finger"]
        listing.add(image, finger, subject, sensor)
