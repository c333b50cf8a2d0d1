"""Finds what fpvit has stored at a path, to describe it or to verify it whole."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, cast

from PIL import Image

from fpvit import __version__
from fpvit.base.checksums import (
    DAMAGED,
    INTACT,
    OF_FILES,
    Finding,
    damaged,
    examined,
    intact_archive,
    is_intact,
    is_sealed,
    sha256_of,
)
from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, any_path, local_path
from fpvit.base.terminal import aligned
from fpvit.data import records
from fpvit.data.dataset import Dataset, check_shards, describe_shards, holds_shards
from fpvit.data_prep.layouts import ListingOptions, list_prints
from fpvit.front_ends.inspection import describe_prints, holds_prints
from fpvit.front_ends.resolver import PrintOptions, split_position
from fpvit.inference.export_manifest import describe_export, files_of, holds_export, read_manifest
from fpvit.inference.gallery_store import OtherDatabase, holds_gallery, transaction
from fpvit.inference.model_files import model_path
from fpvit.inference.template import Template
from fpvit.prints.files import TEMPLATE_SUFFIX

# Says what a path holds. Each kind imports its own libraries, since some take seconds.


def describe(path: StrPath | None, options: ListingOptions) -> str:
    """Describes whatever is stored at `path`, or the devices if there is no path."""
    if path is None:
        return _describe_devices()
    given, (path, position) = path, split_position(path)
    if holds_shards(path):
        return describe_shards(Dataset(path))
    if path.suffix.lower() == TEMPLATE_SUFFIX and path.is_file():
        return _describe_template(Template.from_bytes(path))
    print_options = cast(PrintOptions, vars(options) | {"position": position or options.position})
    if holds_prints(path, print_options):
        return describe_prints(path, print_options)

    if holds_gallery(path):
        from fpvit.inference.gallery_upkeep import describe_gallery

        return describe_gallery(path)
    if holds_export(path):
        return describe_export(path)

    from fpvit.inference.model import describe_model, load_model
    from fpvit.inference.model_files import holds_model, model_path
    from fpvit.inference.runs import describe_run, holds_run
    from fpvit.training.paper.reproduce import describe_reproduction, holds_reproduction
    from fpvit.training.recipe import describe_recipe, holds_recipe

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
    from fpvit.inference.gallery_upkeep import list_ids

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
            ("minutiae", f"{len(template.local.minutiae)} ({template.minutiae_from})"),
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


# Finds what fpvit has stored at a path, and has each thing verified whole.
#
# Each kind imports its own libraries, since some take seconds.

_GOLDEN = ".golden.npz"
_MOST_DOCUMENT_BYTES = 1 << 28
# A file with one of these names counts as fpvit's even if it is no longer JSON.
_DOCUMENTS = {
    *("adaptation.json", "curves.json"),
    *("explanation.json", "folds.json", "front_end.json", "metrics.json", "prints.json"),
    *("recipe.json", "reproduction.json", "results.json", "run.json", "synthesis.json"),
}


@dataclass(frozen=True)
class CheckReport:
    """This is the result of `check`. It is true only if nothing is damaged.

    Attributes:
        findings: One finding for each stored thing.
        ignored: The other files, which fpvit did not write or which have no checksums, such as
            images, score files and pages.
    """

    findings: list[Finding]
    ignored: list[str]

    def __bool__(self) -> bool:
        return all(finding.state != DAMAGED for finding in self.findings)


def check(
    path: StrPath, *, save_to: StrPath | None = None, model: StrPath | None = None
) -> CheckReport:
    """Reads all of something that fpvit stored, and compares it with its checksums.

    It changes nothing at `path`.

    Args:
        path: A gallery, model, template, export, checkpoint, set of shards or other stored file, or
            a folder that holds any of those.
        save_to: For a gallery, a new file that gets its intact prints.
        model: With `save_to`, a copy of the gallery's model, in case its own is damaged.

    Returns:
        The state of each thing, and what can be saved of a damaged one.

    Raises:
        InputError: `path` holds nothing that fpvit stored.
    """
    place = any_path(path) if any_path(path).exists() else model_path(path)
    if not place.exists():
        raise InputError(f"{place}: no such file or folder.")
    if model is not None and save_to is None:
        raise InputError("--model is for the new gallery of --save-to. Give both, or neither.")
    if save_to is not None:
        from fpvit.inference.gallery_upkeep import check_gallery

        if not holds_gallery(place):
            raise InputError(f"--save-to is for galleries, and {place} cannot be opened as one.")
        return CheckReport(check_gallery(place, local_path(save_to), model), [])
    found = list(_in_folder(place) if place.is_dir() else _in_file(place, named=True))
    findings = list(dict.fromkeys(one for one in found if isinstance(one, Finding)))
    if not findings:
        raise InputError(
            f"{place} holds nothing that fpvit stores with a checksum, or is too damaged to be "
            "recognised. If fpvit wrote it, restore it from a copy."
        )
    checked = {finding.path for finding in findings}
    return CheckReport(
        findings, [one for one in found if isinstance(one, str) and one not in checked]
    )


def _in_folder(folder: Path) -> Iterator[Finding | str]:
    """Yields a finding for each stored thing below `folder`, and the path of each other file."""
    items = {item.name: item for item in sorted(folder.iterdir()) if item.name[0] != "."}
    if holds_shards(folder) or any(name.startswith(records.RECORD_FILES) for name in items):
        yield check_shards(folder)
        return
    if "_CHECKPOINT_METADATA" in items or (folder / "default/_METADATA").is_file():
        from fpvit.training.checkpoints import check_checkpoint

        yield check_checkpoint(folder)
        return
    weights = [name for name in items if fnmatch(name, "weights-*.safetensors")]
    if weights or ("model.json" in items and _is_ours(items["model.json"])):
        yield examined(folder, "model", lambda: _verify_bundle(folder))
        if {"export.json", "golden.npz"} & set(items):
            yield examined(folder, "export", lambda: _verify_export(folder))
        ours = {*weights, "model.json", "export.json", "golden.npz"}
        items = {name: item for name, item in items.items() if name not in ours}
    if {"checkpoints", "metrics.jsonl"} <= set(items) or _is_ours(folder / "run.json"):
        from fpvit.training.checkpoints import check_progress

        yield examined(folder / "run.json", "run", lambda: _verify_run(folder))
        yield from check_progress(folder)
        for name in ("run.json", "metrics.jsonl", "checkpoints"):
            items.pop(name, None)
    if "synthesis.json" in items:
        pictures = [items.pop(name) for name in list(items) if name.endswith(".png")]
        yield _check_pictures(folder, pictures)
    for item in items.values():
        if not item.is_dir():
            yield from _in_file(item, named=False)
        elif not item.is_symlink():  # A link can lead in a circle.
            yield from _in_folder(item)


def _in_file(file: Path, named: bool) -> Iterator[Finding | str]:
    """Does the same for one file. If the user `named` a part of something, the whole is checked."""
    name = file.name
    is_part = name in (records.DOCUMENT, records.LABELS, *records.TFDS_METADATA, "model.json")
    if named and (is_part or name.startswith((records.RECORD_FILES, "weights-", "export.json"))):
        yield from _in_folder(file.parent)
    elif not file.is_file():
        yield str(file)
    elif graph := _export_of(file):
        yield examined(graph, "export", lambda: _verify_export(graph))
    elif name.endswith(".json"):
        yield from _check_document(file) if _is_ours(file) else [str(file)]
    elif name.endswith(".npz"):
        yield examined(file, "arrays", lambda: bool(intact_archive(file)))
    elif name == "metrics.jsonl":
        from fpvit.training.checkpoints import check_log

        yield check_log(file.parent)
    elif _is_gallery(file):
        from fpvit.inference.gallery_upkeep import check_gallery

        yield from check_gallery(file, None, None)
    elif name.lower().endswith(".fpt") or _start_of(file).startswith(b"FPVT"):
        from fpvit.inference.template import Template

        yield examined(file, "template", lambda: Template.from_bytes(file) is not None)
    else:
        yield str(file)


def _start_of(file: Path) -> bytes:
    with file.open("rb") as content:
        return content.read(100)


def _is_gallery(file: Path) -> bool:
    """Tells a gallery from other files, even if one of the marks in its header is damaged."""
    if not holds_gallery(file):
        return _start_of(file)[68:72] == b"fpvt"
    try:
        with transaction(file):  # A plain `open` would drop the locks that this process holds.
            return True
    except InputError as error:
        return not isinstance(error, OtherDatabase)


def _parsed(file: Path) -> Any:
    """Returns the content of a JSON file, or None if it is no JSON or far too large to be ours."""
    with contextlib.suppress(ValueError, RecursionError):
        if file.stat().st_size <= _MOST_DOCUMENT_BYTES:
            return json.loads(file.read_bytes())
    return None


def _is_ours(file: Path) -> bool:
    if not file.is_file():
        return False
    if isinstance(content := _parsed(file), dict):
        ours = str(content.get("format")).startswith("fpvit ")
        return ours or ("format_version" in content and is_sealed(content))
    return content is None and (file.name in _DOCUMENTS or b'"fpvit ' in _start_of(file))


def _check_document(file: Path) -> Iterator[Finding]:
    """Checks a JSON document, and any other files whose digests it lists."""
    if not is_intact(content := _parsed(file)):
        cause = "it is no whole JSON" if content is None else "it does not agree with its checksum"
        yield Finding(str(file), "document", DAMAGED, str(damaged(file, cause)))
        return
    yield examined(file, "document", lambda: is_sealed(content))
    for name, digest in content.get(OF_FILES, {}).items():
        yield _check_listed(file.parent / name, digest)
    if digest := content.get("weights_sha256"):  # The front end's recipe has finished.
        yield _check_listed(file.with_name("weights.safetensors"), digest)


def _check_listed(file: Path, digest: str) -> Finding:
    return examined(file, "file", lambda: _verify_digest(file, digest))


def _verify_digest(file: Path, digest: str) -> bool:
    if sha256_of(file) != digest:
        raise damaged(file, "it does not agree with its checksum")
    return True


def _verify_bundle(folder: Path) -> bool:
    from fpvit.inference.model_files import DOCUMENT, check_files

    check_files(lambda name: (folder / name).read_bytes(), folder)
    return is_sealed(_parsed(folder / DOCUMENT))


def _verify_run(workdir: Path) -> bool:
    from fpvit.inference.runs import RUN, fold_of

    fold_of(workdir)  # This reads the record, and the folds if the run has one.
    return is_sealed(_parsed(workdir / RUN.file))


def _export_of(file: Path) -> Path | None:
    """Returns the exported graph that a file is or accompanies, if it is a part of an export."""
    graph = file.with_name(file.name.removesuffix(_GOLDEN).removesuffix(".json") or file.name)
    manifest, golden = files_of(graph, False)
    if golden.is_file() or (manifest.is_file() and b'"fpvit export"' in _start_of(manifest)):
        return graph
    return None


def _verify_export(export: Path) -> bool:
    manifest, golden = read_manifest(export), files_of(export, export.is_dir()).golden
    if "golden_sha256" in manifest:
        return _verify_digest(golden, manifest["golden_sha256"])
    intact_archive(golden)
    return False


def _check_pictures(folder: Path, pictures: list[Path]) -> Finding:
    """Checks the images of a synthetic set, by the checksums that every PNG file has."""
    faults = []
    for picture in pictures:
        try:
            with picture.open("rb") as file, Image.open(file, formats=["PNG"]) as image:
                image.verify()
        except Exception:  # Pillow raises many kinds.
            faults.append(f"{picture} is damaged.")
    with contextlib.suppress(KeyError, TypeError):  # The document gets a finding of its own.
        sizes = _parsed(folder / "synthesis.json")
        if is_intact(sizes) and (count := sizes["fingers"] * sizes["impressions"]) > len(pictures):
            faults.append(f"{count - len(pictures):,} of its {count:,} images are missing.")
    if not faults:
        return Finding(str(folder), "synthetic set", INTACT, f"It has {len(pictures):,} image(s).")
    remedy = "Delete any damaged image. The same 'fpvit synthesize' makes what is missing."
    return Finding(str(folder), "synthetic set", DAMAGED, "\n".join([*faults[-20:], remedy]))
