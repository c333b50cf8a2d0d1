"""A CSV file that lists the images and their labels."""

import os
from pathlib import Path

from fpvit.canvas.sources import Source
from fpvit.data.schema import Label
from fpvit.data_prep.listing import Entry, Listing
from fpvit.prints.files import without_image_suffix
from fpvit.prints.resolution import MAX_PPI, MIN_PPI
from fpvit.tables import Row, read_table

EXPECTED = (
    "a CSV file with the columns path and finger, and optionally subject, sensor, ppi, minutiae"
)


def scan(listing: Listing, manifest: Path) -> None:
    """Paths are relative to the manifest. With subjects, a finger is known by both labels."""
    owned: dict[str, bool] = {}
    for row in read_table(manifest, ("path", "finger"), ("subject", "sensor", "ppi", "minutiae")):
        subject, finger, sensor = map(row.label, ("subject", "finger", "sensor"))
        if owned.setdefault(finger, bool(subject)) != bool(subject):
            raise row.error(f"finger '{finger}' has a subject on some lines and none on others.")
        finger = f"{subject}/{finger}" if subject else finger
        ppi = row.number("ppi") if row["ppi"] else None
        if ppi is not None and not MIN_PPI <= ppi <= MAX_PPI:
            raise row.error(f"ppi '{row['ppi']}' is not between {MIN_PPI} and {MAX_PPI}.")
        path = _path(row, "path", listing.root)
        name = without_image_suffix(Path(os.path.relpath(path, listing.root)).as_posix())
        source = Source(name, path, ppi, _path(row, "minutiae", listing.root) or None)
        listing.entries.append(Entry(source, Label(name, finger, subject or finger, sensor)))


def _path(row: Row, column: str, root: Path) -> str:
    return str(root / os.path.expanduser(row[column].replace("\\", "/"))) if row[column] else ""
