"""Finds what fpvit has stored at a path, to describe it or to verify it whole.

The tables at the end list every stored kind. A kind that needs JAX imports it only once it is
found, since that takes seconds.
"""

import contextlib
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple, cast

from PIL import Image

from fpvit import __version__
from fpvit.base import checksums
from fpvit.base.checksums import DAMAGED, INTACT, Finding, damaged, examined
from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, any_path, local_path
from fpvit.base.terminal import aligned
from fpvit.cli.flags import model_summary
from fpvit.data import records
from fpvit.data.dataset import Dataset, check_shards, describe_shards, holds_shards
from fpvit.data_prep.layouts import ListingOptions, list_prints
from fpvit.front_ends.inspection import describe_prints, holds_prints
from fpvit.front_ends.resolver import PrintOptions, split_position
from fpvit.inference.export_manifest import describe_export, files_of, other_digests, read_manifest
from fpvit.inference.gallery_store import OtherDatabase, holds_gallery, transaction
from fpvit.inference.model_files import DOCUMENT, Bundle, holds_model, model_path
from fpvit.inference.runs import (
    RECIPE,
    REPRODUCTION,
    RUN,
    SWEEP,
    describe_run,
    describe_sweep,
    fold_of,
)
from fpvit.inference.template import Template
from fpvit.prints.files import TEMPLATE_SUFFIX

_GOLDEN = ".golden.npz"
_MOST_DOCUMENT_BYTES = 1 << 28
# A file with one of these names counts as fpvit's even if it is no longer JSON.
_DOCUMENTS = {
    *("adaptation.json", "curves.json", "sweep.json", "tabulation.json"),
    *("explanation.json", "folds.json", "front_end.json", "metrics.json", "prints.json"),
    *("recipe.json", "reproduction.json", "results.json", "run.json", "synthesis.json"),
}
# To check one of these files is to check its folder.
_PARTS_OF_A_WHOLE = (
    *(records.DOCUMENT, records.LABELS, *records.TFDS_METADATA, f"{records.RECORD_FILES}*"),
    *("model.json", "weights-*", "export.json*"),
)
_WEIGHTS = "weights-*.safetensors"


class _Kind(NamedTuple):
    """Says how to recognise, describe and verify one kind of stored thing."""

    holds: Callable[..., bool]  # It gets a file, or a folder and its names. It allows for damage.
    describe: Callable[[Path], str] | None = None
    check: Callable[[Path], Iterable[Finding]] | None = None
    parts: tuple[str, ...] = ()  # In a folder, `check` covers the names that match these.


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
    is_part = place.is_file() and _is_among(place.name, _PARTS_OF_A_WHOLE)
    found = list(_findings(place.parent if is_part else place))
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


def describe(path: StrPath | None, options: ListingOptions) -> str:
    """Describes whatever is stored at `path`, or the devices if there is no path."""
    if path is None:
        return _describe_devices()
    place, position = split_position(path)
    if not place.exists():
        place = model_path(path)
    if texts := [kind.describe(place) for kind in _kinds(place, _items(place)) if kind.describe]:
        return "\n".join(texts)
    print_options = cast(PrintOptions, vars(options) | {"position": position or options.position})
    if holds_prints(place, print_options):
        return describe_prints(place, print_options)
    return _describe_labelled_images(place, options)


def _findings(place: Path) -> Iterator[Finding | str]:
    """Yields a finding for each stored thing at or below `place`, and each other file's path."""
    items = _items(place)
    kinds = _kinds(place, items)
    if not kinds and not place.is_dir():
        yield str(place)
    for kind in kinds:
        if kind.check:
            yield from kind.check(place)
    covered = [pattern for kind in kinds for pattern in kind.parts]
    for name, item in items.items():
        # A link to a folder can lead in a circle.
        if not _is_among(name, covered) and not (item.is_dir() and item.is_symlink()):
            yield from _findings(item)


def _kinds(place: Path, names: Collection[str]) -> list[_Kind]:
    """Returns what a place holds. A file is of one kind, and a folder may be of several."""
    if place.is_file():
        return next(([kind] for kind in _FILE_KINDS if kind.holds(place)), [])
    kinds = []
    for kind in _FOLDER_KINDS if place.is_dir() else ():
        if kind.holds(place, names):
            kinds.append(kind)
            if "*" in kind.parts:
                break
    return kinds


def _items(place: Path) -> dict[str, Path]:
    items = sorted(place.iterdir()) if place.is_dir() else []
    return {item.name: item for item in items if not item.name.startswith(".")}


def _is_among(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _is_shards(folder: Path, names: Collection[str]) -> bool:
    return holds_shards(folder) or any(name.startswith(records.RECORD_FILES) for name in names)


def _is_checkpoint(folder: Path, names: Collection[str]) -> bool:
    return "_CHECKPOINT_METADATA" in names or (folder / "default/_METADATA").is_file()


def _is_bundle(folder: Path, names: Collection[str]) -> bool:
    return any(fnmatch(name, _WEIGHTS) for name in names) or _is_ours(folder / DOCUMENT)


def _is_exported_folder(folder: Path, names: Collection[str]) -> bool:
    """Tells a SavedModel or a model for timm that fpvit wrote. A bundle is a kind of its own."""
    return _is_ours(files_of(folder, True).manifest) and not _is_bundle(folder, names)


def _is_run(folder: Path, names: Collection[str]) -> bool:
    return {"checkpoints", "metrics.jsonl"}.issubset(names) or _is_ours(folder / RUN.file)


def _is_template(file: Path) -> bool:
    return file.suffix.lower() == TEMPLATE_SUFFIX or _start_of(file).startswith(b"FPVT")


def _is_gallery(file: Path) -> bool:
    """Tells a gallery from other files, even if one of the marks in its header is damaged."""
    if not holds_gallery(file):
        return _start_of(file)[68:72] == b"fpvt"
    try:
        with transaction(file):  # A plain `open` would drop the locks that this process holds.
            return True
    except InputError as error:
        return not isinstance(error, OtherDatabase)


def _is_ours(file: Path) -> bool:
    if not file.is_file():
        return False
    if isinstance(content := _parsed(file), dict):
        ours = str(content.get("format")).startswith("fpvit ")
        return ours or ("format_version" in content and checksums.is_sealed(content))
    return content is None and (file.name in _DOCUMENTS or b'"fpvit ' in _start_of(file))


def _is_export(file: Path) -> bool:
    manifest, golden = files_of(_graph_of(file), False)
    return golden.is_file() or (manifest.is_file() and b'"fpvit export"' in _start_of(manifest))


def _graph_of(file: Path) -> Path:
    """Returns the exported graph that a file would be or accompany."""
    return file.with_name(file.name.removesuffix(_GOLDEN).removesuffix(".json") or file.name)


def _start_of(file: Path) -> bytes:
    with file.open("rb") as content:
        return content.read(100)


def _parsed(file: Path) -> Any:
    """Returns the content of a JSON file, or None if it is no JSON or far too large to be ours."""
    with contextlib.suppress(ValueError, RecursionError):
        if file.stat().st_size <= _MOST_DOCUMENT_BYTES:
            return json.loads(file.read_bytes())
    return None


def _describe_devices() -> str:
    import jax

    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind} ({jax.default_backend()})"
    return aligned([("fpvit", __version__), ("jax", jax.__version__), ("devices", devices)])


def _describe_template(file: Path) -> str:
    template = Template.from_bytes(file)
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


def _describe_gallery(file: Path) -> str:
    from fpvit.inference.gallery_upkeep import describe_gallery

    return describe_gallery(file)


def _describe_recipe(folder: Path) -> str:
    from fpvit.training.recipe import describe_recipe

    return describe_recipe(folder)


def _describe_reproduction(folder: Path) -> str:
    from fpvit.training.paper.reproduce import describe_reproduction

    return describe_reproduction(folder)


def _check_checkpoint(folder: Path) -> Iterator[Finding]:
    from fpvit.inference.checkpoints import check_checkpoint

    yield check_checkpoint(folder)


def _check_bundle(folder: Path) -> Iterator[Finding]:
    def verify() -> bool:
        Bundle(folder).weights()
        return checksums.is_sealed(_parsed(folder / DOCUMENT))

    yield examined(folder, "model", verify)
    if any(file.exists() for file in files_of(folder, True)):
        yield from _check_export(folder)


def _check_run(workdir: Path) -> Iterator[Finding]:
    from fpvit.inference.checkpoints import check_progress

    def verify() -> bool:
        fold_of(workdir)  # This reads the record, and the folds if the run has one.
        return checksums.is_sealed(_parsed(workdir / RUN.file))

    yield examined(workdir / RUN.file, "run", verify)
    yield from check_progress(workdir)


def _check_log(file: Path) -> Iterator[Finding]:
    from fpvit.inference.checkpoints import check_log

    yield check_log(file.parent)


def _check_gallery(file: Path) -> Iterable[Finding]:
    from fpvit.inference.gallery_upkeep import check_gallery

    return check_gallery(file, None, None)


def _check_export(part: Path) -> Iterator[Finding]:
    export = part if part.is_dir() else _graph_of(part)

    def verify() -> bool:
        manifest, golden = read_manifest(export), files_of(export, export.is_dir()).golden
        for file, digest in other_digests(export, manifest).items():
            _verify_digest(file, digest)
        if "golden_sha256" in manifest:
            return _verify_digest(golden, manifest["golden_sha256"])
        checksums.intact_archive(golden)
        return False

    yield examined(export, "export", verify)


def _check_document(file: Path) -> Iterator[Finding]:
    """Checks a JSON document, and any other files whose digests it lists."""
    if not checksums.is_intact(content := _parsed(file)):
        cause = "it is no whole JSON" if content is None else "it does not agree with its checksum"
        yield Finding(str(file), "document", DAMAGED, str(damaged(file, cause)))
        return
    yield examined(file, "document", lambda: checksums.is_sealed(content))
    for name, digest in content.get(checksums.OF_FILES, {}).items():
        yield _check_listed(file.parent / name, digest)
    if digest := content.get("weights_sha256"):  # The front end's recipe has finished.
        yield _check_listed(file.with_name("weights.safetensors"), digest)


def _check_listed(file: Path, digest: str) -> Finding:
    return examined(file, "file", lambda: _verify_digest(file, digest))


def _verify_digest(file: Path, digest: str) -> bool:
    if checksums.sha256_of(file) != digest:
        raise damaged(file, "it does not agree with its checksum")
    return True


def _check_pictures(folder: Path) -> list[Finding]:
    """Checks the images of a synthetic set, by the checksums that every PNG file has."""
    pictures = [item for name, item in _items(folder).items() if name.endswith(".png")]
    faults = []
    for picture in pictures:
        try:
            with picture.open("rb") as file, Image.open(file, formats=["PNG"]) as image:
                image.verify()
        except Exception:  # Pillow raises many kinds.
            faults.append(f"{picture} is damaged.")
    with contextlib.suppress(KeyError, TypeError):  # The document gets a finding of its own.
        sizes = _parsed(folder / "synthesis.json")
        if checksums.is_intact(sizes) and (count := sizes["fingers"] * sizes["impressions"]) > len(
            pictures
        ):
            faults.append(f"{count - len(pictures):,} of its {count:,} images are missing.")
    if not faults:
        detail = f"It has {len(pictures):,} image(s)."
        return [Finding(str(folder), "synthetic set", INTACT, detail)]
    remedy = "Delete any damaged image. The same 'fpvit synthesize' makes what is missing."
    return [Finding(str(folder), "synthetic set", DAMAGED, "\n".join([*faults[-20:], remedy]))]


_FOLDER_KINDS = (
    _Kind(
        _is_shards,
        lambda folder: describe_shards(Dataset(folder)),
        lambda folder: [check_shards(folder)],
        parts=("*",),
    ),
    _Kind(_is_checkpoint, check=_check_checkpoint, parts=("*",)),
    _Kind(_is_bundle, check=_check_bundle, parts=(_WEIGHTS, DOCUMENT, "export.json", "golden.npz")),
    _Kind(_is_exported_folder, describe_export, _check_export, parts=("*",)),
    _Kind(_is_run, describe_run, _check_run, parts=(RUN.file, "metrics.jsonl", "checkpoints")),
    _Kind(lambda _, names: RECIPE.file in names, _describe_recipe),
    _Kind(lambda _, names: SWEEP.file in names, describe_sweep),
    _Kind(lambda _, names: REPRODUCTION.file in names, _describe_reproduction),
    _Kind(lambda folder, _: holds_model(folder), model_summary),  # It may lie in a subfolder.
    _Kind(lambda _, names: "synthesis.json" in names, check=_check_pictures, parts=("*.png",)),
)
_FILE_KINDS = (
    _Kind(_is_export, lambda file: describe_export(_graph_of(file)), _check_export),
    _Kind(lambda file: file.name.endswith(".json") and _is_ours(file), check=_check_document),
    _Kind(
        lambda file: file.name.endswith(".npz"),
        check=lambda file: [examined(file, "arrays", lambda: bool(checksums.intact_archive(file)))],
    ),
    _Kind(lambda file: file.name == "metrics.jsonl", check=_check_log),
    _Kind(_is_gallery, _describe_gallery, _check_gallery),
    _Kind(
        _is_template,
        _describe_template,
        lambda file: [examined(file, "template", lambda: Template.from_bytes(file) is not None)],
    ),
)
