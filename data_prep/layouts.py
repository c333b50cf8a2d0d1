"""Chooses a layout for a data set and lists its labelled images."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from fpvit.canvas.settings import CanvasSettings
from fpvit.data_prep import csv_list, errata, folders, fvc, pattern, printsgan, records, sd302
from fpvit.data_prep.listing import Entry, Listing
from fpvit.errors import InputError, unknown
from fpvit.files.storage import Stamp, StrPath, any_path
from fpvit.minutiae.formats import FORMATS, TRANSACTION, MinutiaeFolder, format_named
from fpvit.scans.contents import checked_path
from fpvit.scans.file_readers import is_container
from fpvit.scans.image_files import OWN_PICTURES, is_image, print_files, same_name, walk
from fpvit.scans.positions import as_label
from fpvit.scans.raw_dumps import as_raw_size
from fpvit.scans.resolution import check_ppi

LAYOUTS = {
    "sd302": sd302,
    "printsgan": printsgan,
    "fvc": fvc,
    "folders": folders,
    "records": records,
    "pattern": pattern,
    "manifest": csv_list,
}
# A finger is rolled from nail to nail, so its print is wider than the usual window. A data set
# gets the larger one if at least this share of its prints is rolled.
ROLLED_WINDOW_PX, _ROLLED_SHARE = 512, 0.1
_ROLLED = re.compile(r"(?<![a-z])roll(ed|s)?(?![a-z])", re.IGNORECASE)
# These files belong beside prints, so they are not reported as skipped.
_COMPANIONS = (
    "synthesis.json",
    "explanation.json",
    *OWN_PICTURES,
    *(suffix for known in FORMATS.values() for suffix in known.suffixes),
)


@dataclass(frozen=True, kw_only=True)
class ListingOptions:
    """These options say what you know about a data set of images.

    Attributes:
        layout: How paths give labels: sd302, printsgan, fvc, folders, records, pattern or manifest.
            By default, the layout is detected.
        pattern: A regular expression over names, with the groups finger, subject and sensor.
        errata: A CSV file of prints to relabel or exclude, with the columns name and finger.
        ppi: The resolution of the images. It overrules their headers.
        minutiae: A folder of your own minutiae files, named as the prints are.
        minutiae_format: The format of those files: xyt, xyt-m1, iso, ansi, an2, mnt or min.
            Without a folder, an2 means the minutiae in each print's own transaction.
        position: The finger to take from files that state positions, such as "right-thumb".
        raw_size: The width and height of raw sensor dumps, in pixels.
        allow_unusable: Whether to accept the prints that screening would refuse.
    """

    layout: str | None = None
    pattern: str | None = None
    errata: StrPath | None = None
    ppi: float | None = None
    minutiae: StrPath | None = None
    minutiae_format: str | None = None
    position: str | int | None = None
    raw_size: tuple[int, int] | str | None = None
    allow_unusable: bool = False


def list_prints(source: StrPath, options: ListingOptions) -> Listing:
    """Lists the labelled images of a folder, a manifest or a transaction, sorted by name."""
    source = checked_path(source)
    check_ppi(options.ppi)
    position, raw_size = as_label(options.position), as_raw_size(options.raw_size)
    listing = _scan(source, options)
    records.open_containers(listing, position, raw_size)
    if not listing.entries:
        raise _nothing_found(source, listing, options.layout or options.pattern)
    listing.entries.sort(key=lambda entry: entry.label.name)
    for first, second in zip(listing.entries, listing.entries[1:], strict=False):
        if first.label.name == second.label.name:
            if first.source.path == second.source.path:
                raise InputError(f"{source} lists {first.label.name} twice. Keep one line.")
            raise same_name(first.label.name, first.source.path, second.source.path)
    if options.errata:
        errata.apply(listing, any_path(options.errata))
        if not listing.entries:
            raise InputError(f"{options.errata} excludes every image.")
    _apply_source_options(listing, options)
    return listing


def canvas_for(listing: Listing, chosen: Mapping[str, Any]) -> CanvasSettings:
    """Returns a canvas with the `chosen` settings, and otherwise what suits the listed prints."""
    # On a card that has plain prints too, the positions 1 to 10 are the rolled ones.
    has_plain = any(entry.source.part.startswith("plain-") for entry in listing.entries)

    def is_rolled(entry: Entry) -> bool:
        if entry.source.part.startswith("plain-"):
            return False
        if has_plain and 1 <= entry.source.position <= 10:
            return True
        return bool(_ROLLED.search(f"{listing.root.name}/{entry.label.name}/{entry.label.sensor}"))

    if sum(map(is_rolled, listing.entries)) >= _ROLLED_SHARE * len(listing.entries):
        chosen = {"window_px": ROLLED_WINDOW_PX, **chosen}
    return CanvasSettings.from_dict(chosen)


def _scan(source: Path, options: ListingOptions) -> Listing:
    layout = options.layout.lower() if options.layout else "pattern" if options.pattern else None
    if layout and layout not in LAYOUTS:
        raise unknown("layout", layout, LAYOUTS)
    if options.pattern and layout in ("printsgan", "pattern"):
        layout = "pattern"
    elif options.pattern or layout == "pattern":
        raise InputError("--pattern and --layout pattern go together.")
    if not source.exists():
        raise InputError(f"{source}: no such file or folder.")
    if source.is_file() and layout in (None, "records") and is_container(source):
        listing = Listing("records", source.parent)
        records.scan(listing, [source.name])
        return listing
    if source.is_file() or layout == "manifest":
        if layout not in (None, "manifest") or source.is_dir() or is_image(source.name):
            raise InputError(f"{source}: give a folder of prints, or {csv_list.EXPECTED}.")
        listing = Listing("manifest", source.parent)
        csv_list.scan(listing, source)
        return listing

    stamps: dict[str, Stamp] = {}
    files = list(walk(source, stamps))
    images = print_files(source, files, with_raw=options.raw_size is not None)
    taken = set(images)
    others = {
        file: "not an image file"
        for file in files
        if file not in taken and not file.lower().endswith(_COMPANIONS)
    }
    listing = Listing(layout or _detect(source, images), source, skipped=others, stamps=stamps)
    if options.pattern:
        pattern.scan(listing, images, options.pattern)
    else:
        LAYOUTS[listing.layout].scan(listing, images)
    return listing


def _detect(source: Path, images: list[str]) -> str:
    """Returns the layout that the images' paths suggest, and refuses an ambiguous data set."""
    if any(map(sd302.matches, images)):
        return "sd302"
    if images and all(map(records.stands_alone, images)):
        return "records"
    paths = list(map(PurePosixPath, images))
    groups = Counter((str(path.parent), path.stem.rpartition("_")[0]) for path in paths)
    if 2 * sum(count for (folder, _), count in groups.items() if folder == ".") >= len(images):
        return "fvc"
    # This finds the folders in which the names alone would tell several fingers apart.
    fingers_in = Counter(folder for (folder, stem), count in groups.items() if stem and count > 1)
    sets = [folder for folder, fingers in fingers_in.items() if fingers > 1]
    sets = sets or _session_folders(paths)
    if not sets:
        return "folders"
    named_as_sets = all(re.search(r"fvc|db\d", folder, re.IGNORECASE) for folder in sets)
    if named_as_sets or len({folder for folder, _ in groups}) == 1:
        return "fvc"
    raise InputError(
        f"{source / sets[0]} could hold one finger or several. Say which with --layout folders "
        "(a folder is a finger), --layout fvc (names are FINGER_IMPRESSION, and each folder has "
        "its own fingers) or --pattern '(?P<finger>[^/]+)_[^_/]+$' (folders share their fingers)."
    )


def _session_folders(paths: list[PurePosixPath]) -> list[str]:
    """Returns the folders that share several name stems, as enrol/101_1 and probe/101_2 do."""
    stems = [path.stem.rpartition("_")[0] for path in paths]
    places = Counter(stem for _, stem in {*zip((p.parent for p in paths), stems, strict=True)})
    copies = Counter(path.name for path in paths)
    found: dict[str, set[str]] = {}
    for path, stem in zip(paths, stems, strict=True):
        # The same word in every finger's folder, as in optical_1, is a kind of capture.
        is_word = copies[path.name] > 1 and not re.search(r"\d", stem)
        if stem and places[stem] > 1 and not is_word:
            found.setdefault(str(path.parent), set()).add(stem)
    return [folder for folder, recurring in found.items() if len(recurring) > 1]


def _apply_source_options(listing: Listing, options: ListingOptions) -> None:
    """Gives every entry the resolution and the minutiae file that the options call for."""
    folder, format_name = options.minutiae, options.minutiae_format
    own = MinutiaeFolder(any_path(folder), format_name) if folder else None
    if any(entry.source.minutiae_path for entry in listing.entries):
        format_named(format_name)
    elif format_name and not own and format_name.lower() != TRANSACTION:
        raise InputError("--minutiae-format needs --minutiae, the folder that holds the files.")
    for index, entry in enumerate(listing.entries):
        path = own.file_of(entry.label.name) if own else entry.source.minutiae_path
        ppi = options.ppi or entry.source.ppi
        source = replace(entry.source, ppi=ppi, minutiae_path=path, minutiae_format=format_name)
        source = replace(source, allow_unusable=bool(options.allow_unusable))
        listing.entries[index] = Entry(source, entry.label)


def _nothing_found(source: Path, listing: Listing, chosen: str | None) -> InputError:
    names = (
        [listing.layout]
        if chosen or source.is_file() or listing.layout == "records"
        else list(LAYOUTS)
    )
    lines = [f"Found no labelled prints in {source}. Expected:"]
    lines += [f"  {name}: {LAYOUTS[name].EXPECTED}" for name in names]
    if listing.skipped:
        file, reason = next(iter(listing.skipped.items()))
        lines.append(f"Passed over {len(listing.skipped):,} files, such as {file}: {reason}.")
    return InputError("\n".join(lines))
