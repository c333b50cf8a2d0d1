"""Writes a template file for each of many prints."""

from pathlib import Path
from typing import Unpack

from fpvit.errors import InputError
from fpvit.files.disk import require_writable
from fpvit.files.storage import StrPath, any_path
from fpvit.inference.extraction import extract
from fpvit.inference.loading import load_ready, on_devices
from fpvit.inference.template_bytes import SUFFIX
from fpvit.inputs.fingerprints import Prints, distinct, each_source, listed_if_held
from fpvit.inputs.keywords import PrintOptions, takes_options
from fpvit.inputs.sources import Tally


@takes_options
def write_templates(
    prints: Prints,
    out: StrPath,
    model: StrPath | None = None,
    *,
    workers: int | None = None,
    **options: Unpack[PrintOptions],
) -> dict[str, Path]:
    """Writes the template of each usable print to NAME.fpt, and warns of the others.

    Args:
        prints: One print, a folder of images, or any iterable of those.
        out: The folder for the files. A template of the same name there is replaced.
        model: A model, as for `load`.
        workers: The number of processes, as for `load`.

    Returns:
        The file that was written for each usable print, by name.
    """
    out, sources = any_path(out), listed_if_held(distinct(each_source(prints, options)), prints)
    require_writable(out)
    loaded = on_devices(load_ready(model))
    tally, written = Tally(), {}
    for outcome in extract(loaded, sources, workers=workers, label="template"):
        tally.add(outcome)
        if outcome.product:
            if outcome.name.startswith("/") or ".." in outcome.name.split("/"):
                raise InputError(f"The name {outcome.name!r} would lead out of the folder {out}.")
            written[outcome.name] = out / (outcome.name + SUFFIX)
            outcome.product.save(written[outcome.name])
    tally.report()
    return written
