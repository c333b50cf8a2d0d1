"""What a local disk can take, found out without writing to it."""

import os
import shutil
from pathlib import Path

from fpvit.errors import InputError


def free_bytes(folder: Path) -> int:
    """Refuses a folder that could not be made or written to."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise InputError(f"{folder} cannot be written to: {existing} is no writable folder.")
    return shutil.disk_usage(existing).free
