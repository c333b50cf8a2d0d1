"""Applies the user's corrections, which are a CSV file with the columns name and finger."""

import logging
from dataclasses import replace
from pathlib import Path

from fpvit.data_prep.listing import Entry, Listing
from fpvit.files.text_files import read_table
from fpvit.scans.image_files import without_image_suffix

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
