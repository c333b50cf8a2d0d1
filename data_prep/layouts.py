"""Recognises the layout of a data set, and lists its images with their labels."""

import functools
import logging
import mimetypes
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from fpvit.base.arguments import checked
from fpvit.base.errors import InputError, unknown
from fpvit.base.storage import Stamp, StrPath, absolute, any_path, is_remote, join_path
from fpvit.base.text_files import Row, read_table
from fpvit.data.records import Label
from fpvit.front_ends.resolver import prints_of
from fpvit.front_ends.sources import Source
from fpvit.prints import files
from fpvit.prints.canvas import CanvasSettings
from fpvit.prints.files import CONTAINER_SUFFIXES, RawSize, as_text, suffix_of, without_image_suffix
from fpvit.prints.minutiae_files import FORMATS, TRANSACTION, MinutiaeFolder, format_named
from fpvit.prints.records import as_label, finger_of
from fpvit.prints.scans import HEAD_BYTES, MAX_PPI, MIN_PPI, check_ppi, other_kind

_FVC_FOLDER = re.compile(
    r"FVC[ _-]?(200\d)(?:[ _/-]|Dbs|\.zip)+DB(\d)(?:[ _-]?([AB]))?(?:\.zip)?(?:/|$)", re.IGNORECASE
)
# A competition's own tree has its sets in the folder Dbs, beside documents and programs.
_IN_FVC_TREE = re.compile(r"(.*/)Dbs/DB\d_[AB]/\d+_\d+\.\w+", re.IGNORECASE)
# FVC's files carry no resolution. These are the competitions' published figures.
_FVC_PPI = {
    "2000": (500, 500, 500, 500),
    "2002": (500, 569, 500, 500),
    "2004": (500, 500, 512, 500),
    "2006": (250, 569, 500, 500),
}

_SD302_NAME = re.compile(
    r"(?P<subject>\d{8})_(?P<device>[A-Z])(?:_(?P<ppi>\d{3,4}))?"
    r"_(?P<capture>roll|slap|palm|plain)_(?P<frgp>\d\d)",
    re.IGNORECASE,
)
_SD300_NAME = re.compile(
    r"(?P<subject>\d{8})_(?P<capture>roll|plain)_(?P<ppi>\d{3,4})_(?P<frgp>\d\d)", re.IGNORECASE
)
_SD4_NAME = re.compile(r"(?P<card>[fs])(?P<finger>\d{4})_(?P<frgp>\d\d)", re.IGNORECASE)
_SOCOFING_NAME = re.compile(
    r"(?P<subject>\d+)__[MF]_(?P<finger>(Left|Right)_(thumb|index|middle|ring|little))_finger"
    r"(?P<altered>_CR|_Obl|_Zcut)?",
    re.IGNORECASE,
)
_SOCOFING_PPI = 200  # The prints were reduced from 500 ppi, and their files do not say so.
# Position codes 1 to 10 are fingers, 11 and 12 are flat thumbs, and others are slaps and palms.
_POSITIONS = {f"{code:02d}": f"{code:02d}" for code in range(1, 11)} | {"11": "01", "12": "06"}

# A finger is rolled from nail to nail, so its print is wider than the usual window. A data set
# gets the larger one if at least this share of its prints is rolled.
_ROLLED_WINDOW_PX, _ROLLED_SHARE = 512, 0.1
_ROLLED = re.compile(r"(?<![a-z])roll(ed|s)?(?![a-z])", re.IGNORECASE)
# These files belong beside prints, so they are not reported as skipped.
_COMPANIONS = (
    "synthesis.json",
    "explanation.json",
    *files.OWN_PICTURES,
    *(suffix for known in FORMATS.values() for suffix in known.suffixes),
)

_Copies = list[tuple[str, re.Match[str]]]  # Each is an image, and the parts of its name.

_PATTERN_GROUPS = {"finger", "subject", "sensor"}

_MANIFEST = (
    "a CSV file with the columns path and finger, and optionally subject, sensor, ppi, minutiae"
)

_log = logging.getLogger(__name__)


@checked
@dataclass(frozen=True, kw_only=True)
class ListingOptions:
    """These options say what you know about a data set of images.

    Attributes:
        layout: How paths give labels: folders, fvc, sd302, sd300, sd4, socofing, printsgan,
            records, pattern or manifest. By default, the layout is detected.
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
    # These are the stamps that the listing of a bucket or a zip file gave, by path.
    stamps: dict[str, Stamp] = field(default_factory=dict, repr=False)
    is_zip: bool = False  # This is set if the root is a zip file.

    def add(
        self, file: str, finger: str, subject: str = "", sensor: str = "", ppi: float | None = None
    ) -> None:
        """Adds one image. `file` is relative to the root."""
        name = without_image_suffix(file)
        source = Source(name, join_path(self.root, file), ppi, member=file if self.is_zip else "")
        label = Label(name, as_text(finger), as_text(subject or finger), as_text(sensor))
        self.entries.append(Entry(source, label))


def list_prints(source: StrPath, options: ListingOptions) -> Listing:
    """Lists the labelled images of a folder, zip file, manifest or transaction, sorted by name."""
    source = files.checked_path(source)
    check_ppi(options.ppi)
    position, raw_size = as_label(options.position), files.as_raw_size(options.raw_size)
    listing = _scan(source, options)
    _open_containers(listing, position, raw_size)
    if not listing.entries:
        raise _nothing_found(source, listing, options.layout or options.pattern)
    listing.entries.sort(key=lambda entry: entry.label.name)
    for first, second in zip(listing.entries, listing.entries[1:], strict=False):
        if first.label.name == second.label.name:
            if first.source.path == second.source.path:
                raise InputError(f"{source} lists {first.label.name} twice. Keep one line.")
            raise files.same_name(first.label.name, first.source.path, second.source.path)
    if options.errata:
        _apply_errata(listing, any_path(options.errata))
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
        chosen = {"window_px": _ROLLED_WINDOW_PX, **chosen}
    return CanvasSettings.from_dict(chosen)


class FvcSet(NamedTuple):
    """This tuple names one set of a Fingerprint Verification Competition."""

    folder: str
    year: str
    database: int
    part: str  # This is "A", "B", or empty if the folder's name does not say.

    @classmethod
    def holding(cls, path: str) -> "FvcSet | None":
        """Returns the set that the folders of a path are named after, if there is one."""
        for found in reversed(list(_FVC_FOLDER.finditer(path))):
            return cls(path[: found.end()], found[1], int(found[2]), (found[3] or "").upper())
        return None

    @property
    def ppi(self) -> int | None:
        """The resolution of the set's sensor, if it is known."""
        return dict(enumerate(_FVC_PPI.get(self.year, ()), start=1)).get(self.database)

    def __str__(self) -> str:
        return f"FVC{self.year} DB{self.database} {self.part}".strip()


# Each layout has a function that labels the images which it expects.


def _list_folders(listing: Listing, images: Iterable[str], sensor: str = "") -> None:
    """Adds each image to `listing`, with the path of its folder as its finger."""
    for image in images:
        if finger := image.rpartition("/")[0]:
            listing.add(image, finger, sensor=sensor)
        else:
            listing.skipped[image] = "it is not inside a finger's folder"


def _list_fvc(listing: Listing, images: Sequence[str]) -> None:
    """Takes a name up to its last underscore as the finger, and an FVC folder's resolution."""
    root, unusual = listing.root.resolve(), {}
    trees = _fvc_trees(root, images)
    for image in images:
        path = PurePosixPath(image)
        stem, folder = path.stem.rpartition("_")[0], "/".join(path.parent.parts)
        named = FvcSet.holding(join_path(root, folder))
        if not stem:
            listing.skipped[image] = "its name is not FINGER_IMPRESSION"
            continue
        if not named and trees and join_path(root, image).startswith(trees):
            listing.skipped[image] = "it is in none of its competition's sets"
            continue
        if (ppi := named.ppi if named else None) not in (None, 500) and named:
            unusual[f"FVC{named.year} DB{named.database}"] = ppi
        # Sets reuse their numbers for other fingers, except these two, which share their fingers.
        shared = named and named.year == "2000" and named.database in (1, 2)
        prefix = ("FVC2000_DB1+DB2/" if shared else f"{folder}/") if folder else ""
        subject = re.fullmatch(r"(\d+)_\d+", stem)
        listing.add(image, prefix + stem, prefix + subject[1] if subject else "", folder, ppi)
    for name, ppi in unusual.items():
        _log.info("A folder named after %s is %d ppi, unless --ppi is given.", name, ppi)


def _fvc_trees(root: Path, images: Iterable[str]) -> tuple[str, ...]:
    """Returns the folder of each competition that is laid out as in the Handbook's download."""
    paths = (join_path(root, image) for image in images if "db" in image.lower())
    return tuple({t[1] for p in paths if (t := _IN_FVC_TREE.fullmatch(p)) and FvcSet.holding(p)})


def _list_nist(listing: Listing, images: Iterable[str], names: re.Pattern[str]) -> None:
    """Adds each capture of a single finger of SD 302 or SD 300, at 500 ppi if it can.

    SD 300 names no device, so its rolled and its plain prints count as two sensors.
    """
    captures: dict[str, _Copies] = {}
    for image, name in _named(listing, images, names):
        if name["frgp"] not in _POSITIONS:
            listing.skipped[image] = "a slap or palm, not a single finger"
        else:
            parts = (text for part, text in name.groupdict().items() if part != "ppi")
            captures.setdefault("_".join(parts).upper(), []).append((image, name))
    for copies in captures.values():
        copies.sort(key=lambda copy: (copy[1]["ppi"] != "500", "segmented" not in copy[0]))
        image, name = _first_copy(listing, copies)
        finger = f"{name['subject']}_{_POSITIONS[name['frgp']]}"
        sensor = name["device"].upper() if "device" in names.groupindex else name["capture"].lower()
        listing.add(image, finger, name["subject"], sensor, float(name["ppi"] or 0) or None)


def _list_sd4(listing: Listing, images: Iterable[str]) -> None:
    """Adds the two rolled prints of each finger of SD 4, whose names do not tell the people."""
    captures: dict[str, _Copies] = {}
    for image, name in _named(listing, images, _SD4_NAME):
        captures.setdefault(name[0].lower(), []).append((image, name))
        listing.skipped.pop(f"{os.path.splitext(image)[0]}.txt", None)  # It describes the print.
    for copies in captures.values():
        image, name = _first_copy(listing, copies)
        listing.add(image, name["finger"], sensor="rolled", ppi=500)


def _list_socofing(listing: Listing, images: Iterable[str]) -> None:
    """Adds each print of SOCOFing and its altered copies. Each folder counts as a sensor."""
    captures: dict[tuple[str, str], _Copies] = {}
    for image, name in _named(listing, images, _SOCOFING_NAME):
        folder = PurePosixPath(image).parent.name
        captures.setdefault((folder.lower(), name[0].lower()), []).append((image, name))
    for copies in captures.values():
        image, name = _first_copy(listing, copies)
        finger = f"{name['subject']}_{name['finger'].lower()}"
        listing.add(image, finger, name["subject"], PurePosixPath(image).parent.name, _SOCOFING_PPI)
    _log.warning(
        "SOCOFing has one touch of each finger, and its altered prints are edited copies of that. "
        "So its error rates are far lower than those of new touches."
    )


def _named(listing: Listing, images: Iterable[str], names: re.Pattern[str]) -> _Copies:
    """Returns each image whose name has the form `names` with its parts, and skips the others."""
    found = []
    for image in images:
        if name := names.fullmatch(PurePosixPath(image).stem):
            found.append((image, name))
        else:
            listing.skipped[image] = f"its name is not one of the layout {listing.layout}"
    return found


def _first_copy(listing: Listing, copies: _Copies) -> tuple[str, re.Match[str]]:
    """Skips all but the first copy of a capture, which would make a genuine pair with itself."""
    for other, _ in copies[1:]:
        listing.skipped[other] = "another copy of this capture is used"
        listing.used_instead[without_image_suffix(other)] = without_image_suffix(copies[0][0])
    return copies[0]


def _list_records(listing: Listing, images: Iterable[str]) -> None:
    """Adds each container to `listing` as one person, whose fingers `_open_containers` finds."""
    for image in images:
        if files.is_image(image):
            listing.skipped[image] = "it is a plain image, which states no finger position"
        else:
            listing.add(image, without_image_suffix(image))


def _list_pattern(listing: Listing, images: Iterable[str], pattern: str) -> None:
    """Adds each image whose name matches `pattern` to `listing`, and skips the others."""
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise InputError(f"--pattern is not a regular expression: {error}.") from None
    if "finger" not in expression.groupindex or not _PATTERN_GROUPS.issuperset(
        expression.groupindex
    ):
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


def _list_manifest(listing: Listing, manifest: Path) -> None:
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
        path, minutiae = (_path_in(row, column, listing.root) for column in ("path", "minutiae"))
        path, part = _split_position(row, path)
        found.append((path, part, ppi, minutiae or None, (finger, subject or finger, sensor)))

    # Images that are not all below the manifest are named from the folder that does hold them.
    top = Path(_naming_path(str(listing.root)))
    folders = {os.path.dirname(_naming_path(path)) for path, *_ in found}
    if not all(Path(folder).is_relative_to(top) for folder in folders):
        top = Path(os.path.commonpath(list(folders)))
    for path, part, ppi, own, labels in found:
        name = without_image_suffix(Path(os.path.relpath(_naming_path(path), top)).as_posix())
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


def _path_in(row: Row, column: str, root: Path) -> str:
    """Returns the full path or URL that a cell names, or empty text for an empty cell."""
    text = os.path.expanduser(row[column].replace("\\", "/"))
    if is_remote(text):
        bucket, _, name = text.removeprefix("gs://").partition("/")
        return join_path(_bucket(bucket), name)
    return str(Path(text)) if os.path.isabs(text) else text and join_path(root, text)


@functools.cache
def _bucket(name: str) -> Path:
    return any_path(f"gs://{name}")


def _naming_path(path: str) -> str:
    """Returns an absolute path to name a print from, as if buckets were folders on the disk."""
    return os.path.normpath(os.path.join("/", absolute(path)))


class _Layout(NamedTuple):
    """A layout says which files it expects, and has a function that adds them to a listing."""

    expects: str
    add: Callable[[Listing, list[str]], None] | None = None  # The user describes the others.


_LAYOUTS = {
    "sd302": _Layout(
        "SUBJECT_DEVICE[_PPI]_CAPTURE_FRGP.png, such as 00002302_U_500_roll_02.png",
        functools.partial(_list_nist, names=_SD302_NAME),
    ),
    "sd300": _Layout(
        "SUBJECT_CAPTURE_PPI_FRGP.png, such as 00001000_roll_500_02.png",
        functools.partial(_list_nist, names=_SD300_NAME),
    ),
    "sd4": _Layout("fFINGER_FRGP.png and sFINGER_FRGP.png, such as f0001_01.png", _list_sd4),
    "socofing": _Layout("names such as 1__M_Left_index_finger_CR.BMP", _list_socofing),
    "printsgan": _Layout(
        "FINGER/IMPRESSION.png; for other names, give --pattern",
        functools.partial(_list_folders, sensor="PrintsGAN"),
    ),
    "fvc": _Layout(
        "FINGER_IMPRESSION.tif, such as 101_1.tif, or SUBJECT_POSITION_IMPRESSION.png", _list_fvc
    ),
    "folders": _Layout(
        "FINGER/ANY_NAME.png: one folder for each finger, at any depth", _list_folders
    ),
    "records": _Layout(
        "SUBJECT.an2: one ANSI/NIST or ISO 19794-4 file for each person", _list_records
    ),
    "pattern": _Layout(
        r"names that match --pattern, such as '(?P<subject>\d+)-(?P<finger>[LR]\d)'"
    ),
    "manifest": _Layout(_MANIFEST),
}


# These are the steps of `list_prints`.


def _scan(source: Path, options: ListingOptions) -> Listing:
    layout = options.layout.lower() if options.layout else "pattern" if options.pattern else None
    if layout and layout not in _LAYOUTS:
        raise unknown("layout", layout, _LAYOUTS)
    if options.pattern and layout in ("printsgan", "pattern"):
        layout = "pattern"
    elif options.pattern or layout == "pattern":
        raise InputError("--pattern and --layout pattern go together.")
    if not source.exists():
        raise InputError(f"{source}: no such file or folder.")
    if source.is_file() and layout in (None, "records") and files.is_container(source):
        listing = Listing("records", source.parent)
        _list_records(listing, [source.name])
        return listing
    is_zip = suffix_of(source.name) == ".zip" and source.is_file()
    if (source.is_file() and not is_zip) or layout == "manifest":
        if layout not in (None, "manifest") or source.is_dir() or files.is_image(source.name):
            raise InputError(f"{source}: give a folder or zip file of prints, or {_MANIFEST}.")
        with source.open("rb") as file:
            if kind := other_kind(file.read(HEAD_BYTES)).partition(". ")[0]:
                raise InputError(
                    f"{source}: {kind}. Give a folder or a .zip file of prints, or {_MANIFEST}."
                )
        listing = Listing("manifest", source.parent)
        _list_manifest(listing, source)
        return listing

    stamps: dict[str, Stamp] = {}
    if is_zip:
        found = list(members := files.zipped_files(source))
        images = list(filter(files.is_image, found))
        stamps = {join_path(source, image): members[image] for image in images}
    else:
        found = list(files.walk(source, stamps))
        images = files.print_files(source, found, with_raw=options.raw_size is not None)
    taken = set(images)
    reasons = ((file, _why_not_taken(file, is_zip)) for file in found if file not in taken)
    others = {file: reason for file, reason in reasons if reason}
    layout = layout or _detect(source, images)
    listing = Listing(layout, source, skipped=others, stamps=stamps, is_zip=is_zip)
    if options.pattern:
        _list_pattern(listing, images, options.pattern)
    elif add := _LAYOUTS[listing.layout].add:
        add(listing, images)
    return listing


def _why_not_taken(file: str, is_zipped: bool) -> str:
    """Returns the reason to skip a file, or empty text if it belongs beside the prints."""
    suffix = suffix_of(file)
    if is_zipped and suffix in {".zip", *CONTAINER_SUFFIXES, *files.RAW_SUFFIXES}:
        return "only images are read from a zip file, so unpack it first"
    if file.lower().endswith(_COMPANIONS):
        return ""
    if suffix in files.RAW_SUFFIXES:
        return "a raw dump, which needs --raw-size or has an image of its name"
    if (mimetypes.guess_type(f"a{suffix}")[0] or "").startswith("image/"):
        return f"an image of a kind that fpvit does not read ({suffix}), so save it as PNG"
    return "not an image file"


def _detect(source: Path, images: list[str]) -> str:
    """Returns the layout that the images' paths suggest, and refuses an ambiguous data set."""
    paths = list(map(PurePosixPath, images))
    for layout, names in (
        ("sd302", _SD302_NAME),
        ("sd300", _SD300_NAME),
        ("socofing", _SOCOFING_NAME),
    ):
        if any(names.fullmatch(path.stem) for path in paths):
            return layout
    if _is_sd4(source, paths):
        return "sd4"
    if _fvc_trees(source.resolve(), images):
        return "fvc"
    is_grouped = any("/" in image or "_" in image for image in images)
    are_containers = not any(
        files.is_image(i) or suffix_of(i) in files.RAW_SUFFIXES for i in images
    )
    if images and not is_grouped and are_containers:
        return "records"
    groups = Counter((str(path.parent), path.stem.rpartition("_")[0]) for path in paths)
    if len(groups) == 1 and len(images) > 1 and are_containers:
        raise InputError(
            f"The files in {source} could be of one person or of one person each. Say which with "
            "--layout fvc (names are PERSON_VISIT) or --layout records (a file is a person)."
        )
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


def _is_sd4(source: Path, paths: list[PurePosixPath]) -> bool:
    """Tells SD 4 from FINGER_IMPRESSION with names such as s0001_01, s0001_02 and so on."""
    named = {path: name for path in paths if (name := _SD4_NAME.fullmatch(path.stem.lower()))}
    positions = {(name["finger"], name["frgp"]) for name in named.values()}
    if 2 * len(named) <= len(paths) or len(positions) > 1.1 * len(dict(positions)):
        return False
    in_figs = any((path.parent.name or source.name).lower().startswith("figs_") for path in named)
    return in_figs or len({name[0] for name in named.values()}) > len(positions)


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


def _open_containers(listing: Listing, position: str, raw_size: RawSize | None) -> None:
    """Replaces each container of a listing by its single fingers, in any layout.

    If the prints with one label have different positions, that label is a person's. Their fingers
    are then told apart by position.
    """
    entries, fingers_in = [], dict[str, set[str]]()
    for entry in listing.entries:
        whole = replace(entry.source, part="") if entry.source.part else entry.source
        for source, refusal in prints_of(whole, entry.source.part or position, raw_size):
            if refusal:
                listing.skipped[source.name] = refusal
                continue
            if source is entry.source:
                entries.append(entry)
            else:
                entries.append(Entry(source, replace(entry.label, name=source.name)))
            if source.position:
                fingers_in.setdefault(entry.label.finger, set()).add(finger_of(source.part))
    people = {label for label, fingers in fingers_in.items() if len(fingers) > 1}
    listing.entries = []
    for entry in entries:
        source, label = entry.source, entry.label
        if label.finger in people and not source.position:
            listing.skipped[source.name] = (
                "its label has several fingers, and it states no position"
            )
        elif source.position and (label.finger in people or listing.layout == "records"):
            finger = f"{label.finger}/{finger_of(source.part)}"
            listing.entries.append(Entry(source, replace(label, finger=finger)))
        elif source.part.startswith("unknown-") and listing.layout == "records":
            # Nothing says that two prints of unknown position show the same finger.
            listing.skipped[source.name] = "it is one of several prints that state no position"
        else:
            listing.entries.append(entry)


def _apply_errata(listing: Listing, errata: Path) -> None:
    """Relabels or excludes the prints that a CSV file lists.

    The column `name` holds a print's name or its file name. The column `finger` holds its true
    finger, or the word "exclude".
    """
    known: dict[str, list[str]] = {}
    used = {entry.label.name for entry in listing.entries}
    for name in [*used, *map(without_image_suffix, listing.skipped)]:
        for key in {name, name.rpartition("/")[2]}:
            known.setdefault(key, []).append(name)
    subject_of = {entry.label.finger: entry.label.subject for entry in listing.entries}

    corrections: dict[str, str | None] = {}
    for row in read_table(errata, ("name", "finger")):
        key = without_image_suffix(row["name"])
        if key not in known:
            raise row.error(f"the data has no image named '{row['name']}'.")
        meant = {listing.used_instead.get(name, name) for name in known[key]}
        names = [key] if key in used else sorted(meant & used)
        if len(names) > 1:
            raise row.error(f"'{row['name']}' could be {names[0]} or {names[1]}. Give its folder.")
        finger = _finger_in(row, subject_of)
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


def _finger_in(row: Row, fingers: Collection[str]) -> str | None:
    """Returns the finger that a line of errata names, or None if it says "exclude".

    An apostrophe before a finger keeps a spreadsheet from taking it for a formula, and another
    behind it keeps any spaces at its end.
    """
    text = row["finger"]
    if text.lower() == "exclude":
        return None
    quoted = [text[1:].removesuffix("'"), text[1:]] if text.startswith("'") else []
    for finger in (*quoted, text, row.label("finger")):
        if finger in fingers:
            return finger
    raise row.error(
        f"the data has no finger '{text}'. Write 'exclude', or a finger such as '{min(fingers)}'."
    )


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
        ppi = float(options.ppi) if options.ppi else entry.source.ppi
        source = replace(entry.source, ppi=ppi, minutiae_path=path, minutiae_format=format_name)
        source = replace(source, allow_unusable=bool(options.allow_unusable))
        listing.entries[index] = Entry(source, entry.label)


def _nothing_found(source: Path, listing: Listing, chosen: str | None) -> InputError:
    is_known = chosen or listing.layout in ("manifest", "records")
    lines = [f"Found no labelled prints in {source}. Expected:"]
    for name in [listing.layout] if is_known else _LAYOUTS:
        lines.append(f"  {name}: {_LAYOUTS[name].expects}")
    if listing.skipped:
        file, reason = next(iter(listing.skipped.items()))
        lines.append(f"Passed over {len(listing.skipped):,} files, such as {file}: {reason}.")
    return InputError("\n".join(lines))
