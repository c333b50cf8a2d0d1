"""Draws which parts of a print each model's embedding depends on."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Unpack

from fpvit.canvas.arrays import Parts
from fpvit.errors import InputError
from fpvit.files.storage import StrPath, any_path, write_bytes, write_document
from fpvit.inference.attention_rollout import attention_map, vit_in
from fpvit.inference.saliency import occlusion_saliency, share_used
from fpvit.inputs.fingerprints import Prints, find_sources
from fpvit.inputs.keywords import PrintOptions, takes_options
from fpvit.inputs.sources import Tally, canvas_parts
from fpvit.models.bundle import Model, load_model
from fpvit.models.names import choose_models
from fpvit.reports.figures import as_png
from fpvit.reports.print_plots import Explained, plot_explained
from fpvit.scans.image_files import EXPLAINED_SUFFIX
from fpvit.terminal import progress
from fpvit.workflows.naming import system_names

MOST_PRINTS = 1000


@takes_options
def explain(
    prints: Prints,
    out: StrPath,
    models: StrPath | Iterable[StrPath] | None = None,
    **options: Unpack[PrintOptions],
) -> dict[str, Any]:
    """Draws for each print where each model looks: its saliency, and the attention of a ViT.

    Args:
        prints: One print, a folder of images, or any iterable of those.
        out: The folder for the pictures and explanation.json.
        models: One or more models, each as for `fpvit.load`.

    Returns:
        The content of explanation.json.
    """
    out, chosen = any_path(out), choose_models(models) or choose_models(None)
    sources = find_sources(prints, options)
    if len(sources) > MOST_PRINTS:
        raise InputError(
            f"There are {len(sources):,} prints, and this takes at most {MOST_PRINTS:,}."
        )
    files = {source.name: _file_of(source.name) for source in sources}
    loaded = {name: load_model(path) for path, name in system_names(chosen, []).items()}
    settings = list(dict.fromkeys(model.canvas for model in loaded.values()))
    tally, entries = Tally(), {}
    for source in progress("explain", len(sources), "print", sources):
        outcomes = [one for canvas in settings for one in canvas_parts([source], canvas, workers=1)]
        tally.add(next((outcome for outcome in outcomes if outcome.failure), outcomes[0]))
        if source.name in tally.failed:
            continue
        made = zip(settings, outcomes, strict=True)
        parts = {canvas: outcome.product for canvas, outcome in made if outcome.product}
        found = {name: _explained(model, parts[model.canvas]) for name, model in loaded.items()}
        write_bytes(out / files[source.name], as_png(plot_explained(source.name, found)))
        shares = {name: one.share for name, one in found.items()}
        entries[source.name] = {"picture": files[source.name], "share_of_print": shares}
    tally.report()
    content = {"prints": entries, "failed": tally.failed}
    return write_document(out / "explanation.json", "fpvit explanation", 1, content)


def _file_of(name: str) -> str:
    """Returns the name of a print's picture, and refuses one that leads out of the folder."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise InputError(f"The name '{name}' would put its picture outside the output folder.")
    return name + EXPLAINED_SUFFIX


def _explained(model: Model, canvas: Parts) -> Explained:
    saliency, vit = occlusion_saliency(model, canvas), vit_in(model.network)
    attention = None if vit is None else attention_map(vit, canvas)
    return Explained(canvas["image"], saliency, share_used(saliency, canvas), attention)
