"""Defines the listing, which holds a data set's labelled images and its skipped files."""

from dataclasses import dataclass, field
from pathlib import Path

from fpvit.data.schema import Label
from fpvit.files.storage import Stamp, joined
from fpvit.inputs.sources import Source
from fpvit.scans.image_files import as_text, without_image_suffix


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
    # These are the stamps that the listing of a bucket gave, by URL.
    stamps: dict[str, Stamp] = field(default_factory=dict, repr=False)

    def add(
        self, file: str, finger: str, subject: str = "", sensor: str = "", ppi: float | None = None
    ) -> None:
        """Adds one image. `file` is relative to the root."""
        name = without_image_suffix(file)
        source = Source(name, joined(self.root, file), ppi)
        label = Label(name, as_text(finger), as_text(subject or finger), as_text(sensor))
        self.entries.append(Entry(source, label))
