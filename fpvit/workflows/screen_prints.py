"""Grades prints as a given model would see them."""

from typing import Unpack

from fpvit.canvas.settings import CanvasSettings
from fpvit.files.checksums import naming_damage
from fpvit.files.storage import StrPath, read_document
from fpvit.inputs.fingerprints import Prints, find_sources
from fpvit.inputs.keywords import PrintOptions, takes_options
from fpvit.inputs.verdicts import PrintQuality, judge_all
from fpvit.models.names import model_path


@takes_options
def quality(
    prints: Prints,
    model: StrPath | None = None,
    *,
    workers: int | None = None,
    **options: Unpack[PrintOptions],
) -> list[PrintQuality]:
    """Grades prints from 0 to 100, and says why any of them would be refused.

    A file that cannot be read is listed as unusable. `allow_unusable` changes nothing here.

    Args:
        prints: One print, a folder of images, or any iterable of those.
        model: The model that is to match the prints, as for `load`. It decides only whether its
            front end finds enough minutiae. The default is the one in FPVIT_MODEL, or else the
            newest.
        workers: The number of processes. The default is as many as the cores and the job can use.

    Returns:
        The judgement of each print, in order.
    """
    sources = find_sources(prints, options)
    return judge_all(sources, _canvas_of(model), workers)


def _canvas_of(model: StrPath | None) -> CanvasSettings:
    """Reads a model's canvas settings. For a bundle, that needs neither its weights nor JAX."""
    if (file := model_path(model) / "model.json").is_file():
        with naming_damage(file):
            document = read_document(file, "fpvit model", 1, ["canvas"])
            return CanvasSettings.from_dict(document["canvas"])
    from fpvit.models.bundle import load_model

    return load_model(model).canvas
