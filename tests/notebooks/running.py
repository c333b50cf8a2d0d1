"""Runs a notebook as a user would, with other values in its form fields."""

import base64
import dataclasses
import json
import os
import re
from pathlib import Path

import nbclient
import nbformat

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
FAKE_COLAB = Path(__file__).with_name("fake_colab")


@dataclasses.dataclass
class Shown:
    pictures: int
    explorers: int
    text: str


def filled_in(name, **fields):
    """Returns the notebook with each `NAME = ...  # @param` line given its new value."""
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4)
    for field, value in fields.items():
        line = f"{field} = {json.loads(json.dumps(value, default=str))!r}".replace("\\", r"\\")
        changes = 0
        for cell in notebook.cells:
            cell.source, count = re.subn(rf"(?m)^{field} = .*# @param.*$", line, cell.source)
            changes += count
        assert changes == 1, f"{name} has {changes} fields named {field}"
    return notebook


def execute(notebook, folder, environment):
    """Runs all cells in a new kernel, and leaves the pictures in `folder` for a person to see."""
    client = nbclient.NotebookClient(notebook, resources={"metadata": {"path": os.fspath(folder)}})
    cells = client.execute(env=environment).cells
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    pictures = [out.data["image/png"] for out in outputs if "image/png" in out.get("data", {})]
    for number, picture in enumerate(pictures):
        (folder / f"picture-{number}.png").write_bytes(base64.b64decode(picture))
    text = "".join(out.get("text") or out.get("data", {}).get("text/plain", "") for out in outputs)
    pages = [out.get("data", {}).get("text/html", "") for out in outputs]
    return Shown(len(pictures), sum("fpvit explorer" in page for page in pages), text)
