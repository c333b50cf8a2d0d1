"""Connects the notebooks to Google Colab: uploads, downloads, Drive and the sign-in for buckets.

Every function also works in Jupyter, where nothing is mounted and no browser takes part.
"""

import contextlib
import dataclasses
import importlib
import logging
import os
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import fpvit
from fpvit.base import storage
from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, any_path, is_remote, local_path
from fpvit.data import records
from fpvit.data.dataset import Dataset
from fpvit.prints.canvas import CanvasSettings

UPLOAD = "upload"
_DRIVE_ROOTS = ("MyDrive", "Shareddrives")
_KIND, _VERSION = "fpvit notebook shards", 1
_CLEAN: dict[str, Any] = {"wear": 0.0, "varied": False, "look_alikes": False}

_log = logging.getLogger(__name__)


def connect(place: str) -> str:
    """Mounts Drive if `place` is on it, or signs in if `place` is a gs:// path.

    Args:
        place: A path, or the name of a model. A path is on Drive if it has a folder named MyDrive
            or Shareddrives, and Drive is mounted just above that folder.

    Returns:
        `place` itself, which can now be read.
    """
    if is_remote(place) and _in_colab():
        _colab("auth").authenticate_user()
    elif mount := _mount_point(place):
        _colab("drive").mount(str(mount))  # This does nothing if Drive is mounted already.
    return place


def flush(place: StrPath) -> None:
    """Waits until Drive has all that was written to it, if `place` is on Drive.

    The mount uploads in the background, and what it has not uploaded is lost with the runtime.
    """
    if mount := _mount_point(place):
        _colab("drive").flush_and_unmount()
        _colab("drive").mount(str(mount))


def fetch_prints(source: str) -> str:
    """Makes the user's prints readable in this runtime.

    Args:
        source: The word "upload", which asks the browser for images and zip files. It can also be
            a zip file, a folder or a manifest, on this disk, on Drive or in a bucket.

    Returns:
        The path of the prints. Uploads and the contents of zip files are in a temporary folder.
    """
    if source == UPLOAD:
        folder = _upload()
        for archive in [file for file in folder.iterdir() if file.suffix.lower() == ".zip"]:
            _unzip(archive, archive.with_suffix(""))
            archive.unlink()
        return str(_innermost(folder))
    if not connect(source).lower().endswith(".zip"):
        return source
    archive = any_path(source)
    if not archive.is_file():
        raise InputError(f"There is no file {source}. Check the path.")
    folder = _scratch() / "prints"
    _unzip(archive, folder)
    return str(_innermost(folder))


def keep_shards(
    source: str | Mapping[str, Any],
    out: StrPath,
    *,
    canvas: CanvasSettings,
    ppi: float | None = None,
) -> Dataset:
    """Writes shards on the runtime's own disk and keeps them in `out` for later runtimes.

    Drive is slow with many small files, so only the finished shards are copied to it. When `out`
    has them already, the prints are not needed, and nobody is asked to upload them again.

    Args:
        source: What `fetch_prints` takes, or the keyword arguments of `fpvit.synthesize_shards`.
            Synthetic prints are clean and from one sensor, unless those say otherwise.
        out: The folder for the shards. A JSON file beside it records what they were made from.
        canvas: The canvas to draw each print on.
        ppi: The resolution of the prints, if their files do not state it.

    Returns:
        The shards in `out`.
    """
    out = any_path(out)
    record = out.with_name(f"{out.name}.json")
    request = {"source": source, "canvas": dataclasses.asdict(canvas), "ppi": ppi}
    if not record.is_file():
        storage.require_empty(out, "a notebook's shards")
    elif kept := _whole_shards(out):
        earlier = storage.read_document(record, _KIND, _VERSION, request)
        if changed := [key for key, value in request.items() if earlier[key] != value]:
            raise InputError(
                f"{out} holds shards that were made with {changed[0]} = {earlier[changed[0]]!r}. "
                "Restore that setting to resume, or choose a new folder."
            )
        return kept
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(source, str):
            options = fpvit.ListingOptions(ppi=ppi)
            local = fpvit.prepare(fetch_prints(source), scratch, options=options, canvas=canvas)
        else:
            local = fpvit.synthesize_shards(scratch, canvas=canvas, **{**_CLEAN, **source})
        storage.remove_folder(out)  # A disconnect can leave a part of an earlier copy.
        storage.write_document(record, _KIND, _VERSION, request)
        storage.upload_folder(local.path, out)
    flush(out)
    return Dataset(out)


def recover(workdir: StrPath) -> StrPath:
    """Clears away what a disconnect leaves in a workdir on Drive, so that `train` can resume.

    A lock on Drive keeps no other runtime out, and its file can outlive its owner, so it is
    removed. The newest checkpoints may have been uploaded only in part. Those get the suffix
    ".incomplete", and the run resumes from the newest whole one.

    Args:
        workdir: The folder of a run, which need not exist yet.

    Returns:
        `workdir` itself.
    """
    if not _mount_point(workdir):
        return workdir
    # These modules import JAX and Orbax, which takes seconds.
    from fpvit.inference.checkpoints import Checkpoints, verify_checkpoint
    from fpvit.inference.runs import CHECKPOINTS

    (local_path(workdir) / ".lock").unlink(missing_ok=True)
    folder = local_path(workdir).absolute() / CHECKPOINTS
    while (step := Checkpoints.latest_in(folder)) is not None:
        with contextlib.suppress(InputError):
            verify_checkpoint(folder / str(step))
            break
        aside = tempfile.mkdtemp(prefix=f"{step}.", suffix=".incomplete", dir=folder)
        os.rmdir(aside)
        (folder / str(step)).rename(aside)
        _log.warning("Drive has only a part of checkpoint %d, which is now in %s.", step, aside)
    return workdir


def download(folder: StrPath) -> Path:
    """Packs a local folder into a zip file beside it, which Colab sends to the browser.

    Returns:
        The path of the zip file.
    """
    folder = local_path(folder).absolute()
    archive = shutil.make_archive(str(folder), "zip", folder)
    if _in_colab():
        _colab("files").download(archive)
    return Path(archive)


def _in_colab() -> bool:
    return "google.colab" in sys.modules  # Colab's kernel imports it before any cell runs.


def _colab(module: str) -> Any:
    return importlib.import_module(f"google.colab.{module}")


def _mount_point(place: StrPath) -> Path | None:
    """Returns the folder at which Drive must be mounted for `place`, or None if it need not be."""
    if not _in_colab() or is_remote(place):
        return None
    path = local_path(place).absolute()
    roots = [folder for folder in (path, *path.parents) if folder.name in _DRIVE_ROOTS]
    return roots[-1].parent if roots else None


def _scratch() -> Path:
    return Path(tempfile.mkdtemp(prefix="fpvit-"))


def _upload() -> Path:
    if not _in_colab():
        raise InputError("Only Colab can ask for an upload. Give the path of a folder or zip file.")
    (folder := _scratch() / "uploads").mkdir()
    with contextlib.chdir(folder):  # Colab saves uploads in the working directory.
        if not _colab("files").upload():
            raise InputError("No file was uploaded. Run the cell again, and choose your prints.")
    return folder


def _unzip(archive: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    try:
        with archive.open("rb") as file, zipfile.ZipFile(file) as packed:
            # The Finder adds this folder, whose files are named like the images but are not images.
            names = [name for name in packed.namelist() if not name.startswith("__MACOSX/")]
            packed.extractall(folder, names)
    except (zipfile.BadZipFile, RuntimeError) as error:  # A password gives a RuntimeError.
        raise InputError(
            f"{archive.name} cannot be unpacked ({error}). Zip the prints again, with no password."
        ) from error


def _innermost(folder: Path) -> Path:
    """Skips the folders that only wrap one other folder, as most zip files have one."""
    while len(items := list(folder.iterdir())) == 1 and items[0].is_dir():
        folder = items[0]
    return folder


def _whole_shards(folder: Path) -> Dataset | None:
    try:
        shards = Dataset(folder)
    except InputError:
        return None
    return shards if all((folder / name).is_file() for name in records.TFDS_METADATA) else None
