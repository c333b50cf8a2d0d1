"""Draws for each print where each model looks."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Unpack

from matplotlib.figure import Figure

from fpvit.base.errors import InputError
from fpvit.base.storage import (
    StrPath,
    any_path,
    make_document,
    never,
    read_document,
    require_replaceable,
    write_bytes,
    write_document,
)
from fpvit.base.terminal import progress
from fpvit.evaluation.error_plots import heat_over, panels, picture, render, shortened
from fpvit.evaluation.measuring import system_names
from fpvit.front_ends.resolver import PrintOptions, Prints, find_sources, takes_options
from fpvit.front_ends.sources import OutcomeCounts, make_canvases, scan_of
from fpvit.inference.explanations import attention_map, occlusion_saliency, share_used, vit_in
from fpvit.inference.model import Model, load_model
from fpvit.inference.model_files import choose_models
from fpvit.prints.canvas import Canvas, CanvasSettings
from fpvit.prints.files import EXPLAINED_SUFFIX

_MOST_EXPLAINED = 1000
_EXPLANATION = "fpvit explanation"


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
        out: The folder for the pictures and explanation.json, which keeps its other prints.
        models: One or more models, each as for `fpvit.load`.

    Returns:
        The content of explanation.json, as far as it is about these prints.
    """
    out, chosen = any_path(out), choose_models(models) or choose_models(None)
    sources = find_sources(prints, options)
    if len(sources) > _MOST_EXPLAINED:
        raise InputError(
            f"There are {len(sources):,} prints, and this takes at most {_MOST_EXPLAINED:,}."
        )
    files = {source.name: _file_of(source.name) for source in sources}
    document = out / "explanation.json"
    earlier = _explained_in(document)
    loaded = {name: load_model(path) for path, name in system_names(chosen, []).items()}
    settings = list(dict.fromkeys(model.canvas for model in loaded.values()))
    counts, entries = OutcomeCounts(), {}
    for source in progress("explain", len(sources), "print", sources):
        made = {one: next(make_canvases([source], one, workers=1)) for one in settings}
        counts.add(
            next((outcome for outcome in made.values() if outcome.failure), made[settings[0]])
        )
        if source.name in counts.failed:
            continue
        canvases = {one: outcome.product for one, outcome in made.items() if outcome.product}
        figure, shares = _plot_explained(source.name, loaded, canvases)
        file, grey = files[source.name], scan_of(source).grey
        pixels = hashlib.sha256(grey.tobytes()).hexdigest()
        # The oldest documents know a print by its name alone.
        is_same = source.name in earlier and earlier[source.name].get("pixels") in (None, pixels)
        write_bytes(out / file, render(figure, "png"), may_replace=None if is_same else never)
        entries[source.name] = {"picture": file, "pixels": pixels, "share_of_print": shares}
    counts.report()
    content, before = {"prints": entries, "failed": counts.failed}, _explained_in(document)
    whole = content | {"prints": before | entries}
    write_document(document, _EXPLANATION, 1, whole, lambda old: _explained_in(old) == before)
    return make_document(_EXPLANATION, 1, content)


def _explained_in(document: Path) -> dict[str, Any]:
    """Returns the prints of an explanation.json, if there is one, and refuses any other file."""
    try:
        return dict(read_document(document, _EXPLANATION, 1, ["prints"])["prints"])
    except (FileNotFoundError, InputError):
        require_replaceable(document, never)
        return {}


def _file_of(name: str) -> str:
    """Returns the name of a print's picture, and refuses one that leads out of the folder."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise InputError(f"The name '{name}' would put its picture outside the output folder.")
    return name + EXPLAINED_SUFFIX


def _plot_explained(
    name: str, models: Mapping[str, Model], canvases: Mapping[CanvasSettings, Canvas]
) -> tuple[Figure, dict[str, float]]:
    """Draws each model's saliency above any attention, and returns the shares that they use."""
    any_vit = any(vit_in(model.network) for model in models.values())
    figure, rows = panels(2 if any_vit else 1, 1 + len(models), 2.6, 3.0)
    for axes in rows.flat:
        axes.set_axis_off()
    picture(rows[0, 0], next(iter(canvases.values())).image, shortened(name))
    shares = {}
    for column, (label, model) in zip(rows.T[1:], models.items(), strict=True):
        canvas, title = canvases[model.canvas], shortened(label)
        saliency = occlusion_saliency(model, canvas)
        shares[label] = share_used(saliency, canvas)
        used = f"saliency: {shares[label]:.0%} of the print"
        heat_over(column[0], canvas.image, saliency, f"{title}\n{used}")
        if vit := vit_in(model.network):
            attention = attention_map(vit, canvas)
            heat_over(column[1], canvas.image, attention, f"{title}\nViT attention")
    return figure, shares
