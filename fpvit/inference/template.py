"""Defines the template, which is everything that matching needs from one print.

`extraction.extract` makes templates and `scoring.match` scores them. This module needs no JAX.
"""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import numpy as np
from jaxtyping import Float

from fpvit.canvas.arrays import Parts
from fpvit.canvas.settings import CanvasSettings
from fpvit.errors import InputError
from fpvit.files.storage import StrPath, any_path, is_path, write_bytes
from fpvit.inference.template_bytes import MAX_BYTES, Contents, pack, unpack
from fpvit.models.identity import ModelIdentity
from fpvit.scans.contents import Held, checked_path, file_name_of, held_bytes, is_held
from fpvit.scans.image_files import as_text

# This stands for the model of a minutiae file that came with no image. The template of such a file
# holds only `local["minutiae"]`, in pixels at 500 ppi.
NO_MODEL = ModelIdentity("", 0, CanvasSettings())


@dataclass(frozen=True, eq=False)
class Template:
    """A template is what one model made of one print. It holds no image.

    `Embedder.template` makes one. Comparing, scoring, enrolling, searching and verifying take it in
    place of the image, as an object, as its bytes or as its file.

    Attributes:
        name: The name of the print, or empty text. The bytes do not hold it.
        model: The model that made it. `str` gives its permanent name, or the start of its digest.
        embedding: The unit vector of the print.
        quality: The quality of the print from 0 to 100, or None if it is not known.
    """

    name: str
    model: ModelIdentity
    # This is None if the print is to be scored by its minutiae alone, which spares the network.
    embedding: Float[np.ndarray, " width"] | None = field(repr=False)
    # The local matcher re-ranks with these parts of the canvas: mask, ridge field and minutiae.
    local: Parts = field(repr=False)
    minutiae_from: str = ""  # This is as in `Source.minutiae_from`, or empty if that is not known.
    quality: float | None = None
    notices: tuple[str, ...] = field(default=(), repr=False)
    # This is as in the model's `Calibration`. It serves only where that model is not at hand.
    cosine_share: float | None = field(default=None, repr=False)
    # This is true if a calibrated copy of a packaged model made it. The two share their identity.
    recalibrated: bool = field(default=False, repr=False)

    def to_bytes(self) -> bytes:
        """Encodes the template, for a database or a file.

        Returns:
            At most 4,000 bytes, with a format version and a checksum.
        """
        return self._content

    def __bytes__(self) -> bytes:
        return self._content

    def save(self, path: StrPath) -> None:
        """Writes the bytes to a file.

        Args:
            path: The file to write. Its name should end in .fpt.
        """
        write_bytes(any_path(path), self._content)

    @classmethod
    def from_bytes(cls, content: Held | StrPath, *, name: str | None = None) -> "Template":
        """Reads a template, and verifies its checksum.

        Args:
            content: What `to_bytes` gave, an open file, or the path of a file.
            name: The name of the print. The default is the name of its file.

        Returns:
            The template.

        Raises:
            InputError: The content is damaged, is no template, or has a later format version.
        """
        if is_path(content):
            if not (path := checked_path(cast(StrPath, content))).is_file():
                raise InputError(f"{path}: no such file.")
            with path.open("rb") as file:
                place, content = str(path), held_bytes(file, MAX_BYTES)
        elif is_held(content):
            place, content = file_name_of(content), held_bytes(content, MAX_BYTES)
        else:
            raise InputError(f"A template is read from bytes or a file, not from {type(content)}.")
        name = Path(place).stem if name is None else name
        template = cls(as_text(name), **unpack(content, place or "The template")._asdict())
        vars(template)["_content"] = content  # Rounding it again might give other bytes.
        return template

    @functools.cached_property
    def _content(self) -> bytes:
        return pack(Contents(*(getattr(self, name) for name in Contents._fields)))
