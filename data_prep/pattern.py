"""Takes labels from each print's name with the user's own regular expression."""

import re
from collections.abc import Iterable

from fpvit.data_prep.listing import Listing
from fpvit.errors import InputError
from fpvit.scans.image_files import without_image_suffix

EXPECTED = r"names that match --pattern, such as '(?P<subject>\d+)-(?P<finger>[LR]\d)'"
_GROUPS = {"finger", "subject", "sensor"}


def scan(listing: Listing, images: Iterable[str], pattern: str) -> None:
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
