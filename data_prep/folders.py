"""Lists a data set that has one folder for each finger."""

from collections.abc import Iterable

from fpvit.data_prep.listing import Listing

EXPECTED = "FINGER/ANY_NAME.png: one folder for each finger, at any depth"


def scan(listing: Listing, images: Iterable[str], sensor: str = "") -> None:
    """Adds each image to `listing`, with the path of its folder as its finger."""
    for image in images:
        if finger := image.rpartition("/")[0]:
            listing.add(image, finger, sensor=sensor)
        else:
            listing.skipped[image] = "it is not inside a finger's folder"
