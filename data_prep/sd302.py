"""Lists NIST Special Database 302, with its parts merged or side by side."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from fpvit.data_prep.listing import Listing
from fpvit.scans.image_files import without_image_suffix

EXPECTED = "SUBJECT_DEVICE[_PPI]_CAPTURE_FRGP.png, such as 00002302_U_500_roll_02.png"

_NAME = re.compile(
    r"(?P<subject>\d{8})_(?P<device>[A-Z])(?:_(?P<ppi>\d{3,4}))?"
    r"_(?P<capture>roll|slap|palm|plain)_(?P<frgp>\d\d)",
    re.IGNORECASE,
)
# Position codes 1 to 10 are fingers, 11 and 12 are flat thumbs, and others are slaps and palms.
_POSITIONS = {f"{code:02d}": f"{code:02d}" for code in range(1, 11)} | {"11": "01", "12": "06"}


def matches(image: str) -> re.Match[str] | None:
    """Parses an image's name as one of SD 302, or returns None if it is not one."""
    return _NAME.fullmatch(PurePosixPath(image).stem)


def scan(listing: Listing, images: Iterable[str]) -> None:
    """Adds one copy of each capture of a single finger to `listing`, at 500 ppi if it can."""
    captures: dict[tuple[str, ...], list[tuple[str, re.Match[str]]]] = {}
    for image in images:
        if not (name := matches(image)):
            listing.skipped[image] = "its name is not one of SD 302"
        elif name["frgp"] not in _POSITIONS:
            listing.skipped[image] = "a slap or palm, not a single finger"
        else:
            capture = tuple(name[part].upper() for part in ("subject", "device", "capture", "frgp"))
            captures.setdefault(capture, []).append((image, name))
    for copies in captures.values():
        # A capture at two resolutions would make a genuine pair of one image with itself.
        copies.sort(key=lambda copy: (copy[1]["ppi"] != "500", "segmented" not in copy[0]))
        (image, name), *others = copies
        finger = f"{name['subject']}_{_POSITIONS[name['frgp']]}"
        ppi = float(name["ppi"]) if name["ppi"] else None
        listing.add(image, finger, name["subject"], name["device"].upper(), ppi)
        for other, _ in others:
            listing.skipped[other] = "another copy of this capture is used"
            listing.used_instead[without_image_suffix(other)] = without_image_suffix(image)
