"""The browser uploads what is in the folder `to-upload`, and downloads to `downloads`."""

import shutil
from pathlib import Path

from google.colab import home, note


def upload():
    """Saves the files in the working directory and returns them, as Colab does."""
    note("upload")
    chosen = {file.name: file.read_bytes() for file in (home() / "to-upload").glob("*")}
    for name, content in chosen.items():
        Path(name).write_bytes(content)
    return chosen


def download(filename):
    note("download")
    (home() / "downloads").mkdir(exist_ok=True)
    shutil.copy(filename, home() / "downloads")
