"""Lists the doubts that fpvit can have about an image that it was able to read."""

from enum import StrEnum


class Notice(StrEnum):
    """A notice is a doubt about a readable image. Its value is the text that the user sees."""

    ASSUMED_PPI = "no resolution given or in the header, so 500 ppi is assumed; --ppi sets it"
    COARSE_RIDGES = "the ridges are too far apart for the resolution in use; try a higher --ppi"
    FINE_RIDGES = "the ridges are too close for the resolution in use; try a lower --ppi"
    INVERTED = "looks inverted; fpvit expects dark ridges on a light background"
    PHOTO = "looks like a camera photo; fpvit expects a contact print of known resolution"
