"""Says what a path holds. Each kind imports its own libraries, since some take seconds."""

from pathlib import Path
from typing import cast

from fpvit import __version__
from fpvit.data.describe_shards import describe_shards
from fpvit.data.shards import Shards, holds_shards
from fpvit.data_prep.layouts import ListingOptions, list_prints
from fpvit.errors import InputError
from fpvit.exporting.manifest import describe_export, holds_export
from fpvit.files.storage import StrPath, local_path
from fpvit.gallery.store import holds_gallery
from fpvit.inference.template import Template
from fpvit.inference.template_bytes import SUFFIX
from fpvit.inputs.containers import split_position
from fpvit.inputs.describe_prints import describe_prints, holds_prints
from fpvit.inputs.keywords import PrintOptions
from fpvit.terminal import aligned


def describe(path: StrPath | None, options: ListingOptions) -> str:
    """Describes whatever is stored at `path`, or the devices if there is no path."""
    if path is None:
        return _describe_devices()
    given, (path, position) = path, split_position(path)
    if holds_shards(path):
        return describe_shards(Shards(path))
    if path.suffix.lower() == SUFFIX and path.is_file():
        return _describe_template(Template.from_bytes(path))
    print_options = cast(PrintOptions, vars(options) | {"position": position or options.position})
    if holds_prints(path, print_options):
        return describe_prints(path, print_options)

    if holds_gallery(path):
        from fpvit.gallery.describe_gallery import describe_gallery

        return describe_gallery(path)
    if holds_export(path):
        return describe_export(path)

    from fpvit.models.bundle import load_model
    from fpvit.models.bundle_files import holds_model
    from fpvit.models.describe_model import describe_model
    from fpvit.models.names import model_path
    from fpvit.reproduction.reproduce import describe_reproduction, holds_reproduction
    from fpvit.training.workdir import describe_run, holds_run
    from fpvit.workflows.recipe import describe_recipe, holds_recipe

    parts = [describe_run(path)] if holds_run(path) else []
    if holds_recipe(path):
        parts.append(describe_recipe(path))
    if holds_reproduction(path):
        parts.append(describe_reproduction(path))
    if holds_model(model_path(given)):
        parts.append(describe_model(load_model(given)))
    return "\n".join(parts) or _describe_labelled_images(path, options)


def gallery_ids(path: StrPath | None) -> list[str]:
    """Lists the ids of the gallery at `path`, for `fpvit info --ids`."""
    from fpvit.gallery.describe_gallery import list_ids

    if path is None:
        raise InputError("--ids lists the ids of a gallery. Give its path.")
    return list_ids(local_path(path))


def _describe_devices() -> str:
    import jax

    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind} ({jax.default_backend()})"
    return aligned([("fpvit", __version__), ("jax", jax.__version__), ("devices", devices)])


def _describe_template(template: Template) -> str:
    return aligned(
        [
            ("template", f"{len(template.to_bytes()):,} bytes"),
            ("model", template.model),
            ("quality", "unknown" if template.quality is None else f"{template.quality:.0f}"),
            ("minutiae", f"{len(template.local['minutiae'])} ({template.minutiae_from})"),
        ]
    )


def _describe_labelled_images(path: Path, options: ListingOptions) -> str:
    listing = list_prints(path, options)
    labels = [entry.label for entry in listing.entries]
    return aligned(
        [
            ("layout", listing.layout),
            ("prints", f"{len(labels):,}, such as {labels[0].name} of finger {labels[0].finger}"),
            ("fingers", f"{len({label.finger for label in labels}):,}"),
            ("subjects", f"{len({label.subject for label in labels}):,}"),
            ("sensors", ", ".join(sorted({label.sensor or "unnamed" for label in labels}))),
            ("skipped", f"{len(listing.skipped):,} file(s)"),
        ]
    )
