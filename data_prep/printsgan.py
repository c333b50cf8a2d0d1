"""Lists PrintsGAN as public loaders do. A copy with other names needs the `pattern` layout."""

from collections.abc import Iterable

from fpvit.data_prep import folders
from fpvit.data_prep.listing import Listing

EXPECTED = "FINGER/IMPRESSION.png; for other names, give --pattern"


def scan(listing: Listing, images: Iterable[str]) -> None:
    """Adds each image to `listing`, with its folder as its finger and PrintsGAN as its sensor."""
    folders.scan(listing, images, sensor="PrintsGAN")
