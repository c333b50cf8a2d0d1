"""Lists FVC and similar sets, where a file's name up to its last underscore is the finger."""

import logging
import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from fpvit.data_prep.listing import Listing
from fpvit.files.storage import joined

EXPECTED = "FINGER_IMPRESSION.tif, such as 101_1.tif, or SUBJECT_POSITION_IMPRESSION.png"

_DATABASE = re.compile(
    r"FVC[ _-]?(200\d)(?:[ _/-]|Dbs)+DB(\d)(?:[ _-]?[AB])?(?:/|$)", re.IGNORECASE
)
# FVC's files carry no resolution. These are the competitions' published figures.
_PPI = {
    "2000": (500, 500, 500, 500),
    "2002": (500, 569, 500, 500),
    "2004": (500, 500, 512, 500),
    "2006": (250, 569, 500, 500),
}

_log = logging.getLogger(__name__)


def scan(listing: Listing, images: Iterable[str]) -> None:
    """Adds each image to `listing`. A folder named after an FVC set gives the resolution."""
    root, unusual = listing.root.resolve(), {}
    for image in images:
        path = PurePosixPath(image)
        stem = path.stem.rpartition("_")[0]
        if not stem:
            listing.skipped[image] = "its name is not FINGER_IMPRESSION"
            continue
        folder = "/".join(path.parent.parts)
        year, database = (_DATABASE.findall(joined(root, folder)) or [("", "0")])[-1]
        ppi = dict(enumerate(_PPI.get(year, ()), start=1)).get(int(database))
        if ppi not in (None, 500):
            unusual[f"FVC{year} DB{database}"] = ppi
        # Sets reuse their numbers for other fingers, except these two, which share their fingers.
        shared = year == "2000" and database in ("1", "2")
        prefix = ("FVC2000_DB1+DB2/" if shared else f"{folder}/") if folder else ""
        subject = re.fullmatch(r"(\d+)_\d+", stem)
        listing.add(image, prefix + stem, prefix + subject[1] if subject else "", folder, ppi)
    for name, ppi in unusual.items():
        _log.info("A folder named after %s is %d ppi, unless --ppi is given.", name, ppi)
