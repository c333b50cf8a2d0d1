"""Says what an export takes and gives, and turns prints into those inputs. It needs no JAX.

Every export comes with a manifest, which is a JSON file that describes it, and with golden data.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np

from fpvit.base.arguments import checked
from fpvit.base.checksums import OF_FILES, naming_damage, sha256_of
from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, local_path, read_document
from fpvit.base.terminal import aligned, listed_thresholds
from fpvit.front_ends.interface import Print, front_end_of
from fpvit.front_ends.resolver import PrintOptions, Prints, each_source, takes_options
from fpvit.front_ends.sources import Source, process_all, required, usable_canvas
from fpvit.inference.extraction import refusing_flawed
from fpvit.matching.features import flaw_of_vector
from fpvit.prints.canvas import BACKGROUND, FIELD_CELL_PX, MOST_MINUTIAE, CanvasSettings, stack
from fpvit.prints.minutiae import Minutiae, to_iso_rows

KIND, VERSION = "fpvit export", 1
ONNX, STABLEHLO, SAVEDMODEL, LITERT = "onnx", "stablehlo", "savedmodel", "litert"
TIMM, BUNDLE = "timm", "bundle"
# An export in one of these formats is a folder, whose manifest's `sha256` is that of this file.
MAIN_FILES = {SAVEDMODEL: "saved_model.pb", TIMM: "model.safetensors", BUNDLE: "model.json"}
# These are the kinds of input. The last is a canvas as one array, in the form that timm takes.
CANVAS, PIXELS, CHANNELS = "canvas", "pixels", "channels"
WHITE = 255
# A stored export of this kind takes a centred window, and the 255 minutiae of an ISO template.
_RAW, _RAW_SLOTS = "raw", 255


class Files(NamedTuple):
    """This tuple holds the paths of the two files that accompany an export."""

    manifest: Path
    golden: Path


@dataclasses.dataclass(frozen=True)
class Tensor:
    """This class describes one input or output array in the manifest."""

    name: str
    shape: tuple[str | int, ...]  # A size that has a name, such as "batch", may be any number.
    dtype: str
    range: tuple[float, float] | None  # This is None where any finite value can occur.
    padding: str
    content: str


_PIXEL_TENSOR = Tensor(
    "image",
    ("batch", "height", "width"),
    "uint8",
    (0, 255),
    "None. Padding changes the results, so give images of different sizes in separate batches.",
    "Whole images of one finger each: grey pixels at 500 ppi, with dark ridges.",
)


def files_of(export: Path, folder: bool) -> Files:
    """Returns the manifest and golden data, which lie inside a folder or beside a file."""
    if folder:
        return Files(export / "export.json", export / "golden.npz")
    return Files(*(export.with_name(f"{export.name}.{end}") for end in ("json", "golden.npz")))


def matcher_file_of(export: Path) -> Path:
    """Returns the file of the second graph, which `--matcher` writes beside an exported file."""
    return export.with_name(f"{export.stem}.matcher{export.suffix}")


def other_digests(export: Path, manifest: dict[str, Any]) -> dict[Path, str]:
    """Returns the SHA-256 of each file of an export that `read_manifest` does not check."""
    digests = {export / name: digest for name, digest in manifest.get(OF_FILES, {}).items()}
    if "sha256" in manifest.get("matcher", {}):
        digests[matcher_file_of(export)] = manifest["matcher"]["sha256"]
    return digests


def read_manifest(export: Path) -> dict[str, Any]:
    """Reads a manifest, and checks that it belongs to the export and that this is whole."""
    if not export.exists():
        raise InputError(f"{export}: no such file or folder.")
    path = files_of(export, export.is_dir()).manifest
    if not path.is_file():
        raise InputError(
            f"{path} is missing. Give a model that 'fpvit export' wrote, with its files beside it."
        )
    needs = ("sha256", "inputs", "input_kind", "canvas", "output", "export_format")
    manifest = read_document(path, KIND, VERSION, needs)
    main = export / MAIN_FILES.get(manifest["export_format"], "") if export.is_dir() else export
    if not main.is_file() or sha256_of(main) != manifest["sha256"]:
        raise InputError(
            f"{export} is cut short, or is not the model that {path} describes. Copy both again."
        )
    return manifest


def describe_export(export: Path) -> str:
    """Describes an export's inputs, outputs, thresholds and check, with one fact on each line."""

    def line(tensor: dict[str, Any]) -> str:
        shape = " x ".join(map(str, tensor["shape"]))
        return f"{tensor['name']}: {shape} {tensor['dtype']}"

    files = files_of(export, export.is_dir())
    with naming_damage(files.manifest):
        manifest = read_manifest(export)
        check, outputs = manifest["self_check"], manifest.get("outputs", [manifest["output"]])
        thresholds = listed_thresholds(manifest["thresholds"])
        batches = ", ".join(map(str, check["batches"]))
        form = f"{manifest['export_format']}, {manifest['input_kind']} inputs"
        if "weights" in manifest:
            form += f", {manifest['weights']} weights"
        facts = [
            ("export", f"{export} ({form})"),
            *(("input", line(tensor)) for tensor in manifest["inputs"]),
            *(("output", line(tensor)) for tensor in outputs),
            ("canvas", CanvasSettings.from_dict(manifest["canvas"])),
            ("thresholds", thresholds or "none; see 'Thresholds' in the manual's page on export"),
            ("checked", f"cosine {check['lowest_cosine']:.6f} or more, in batches of {batches}"),
        ]
        if matcher := manifest.get("matcher"):
            place = "the signature 'matcher'" if export.is_dir() else matcher_file_of(export)
            facts += [
                ("matcher", place),
                *(("matcher input", line(tensor)) for tensor in matcher["inputs"]),
                *(("matcher output", line(tensor)) for tensor in matcher["outputs"]),
            ]
    return aligned([*facts, *zip(Files._fields, files, strict=True)])


def output_tensors(kind: str, width: int) -> list[Tensor]:
    """Describes the outputs of an export of this kind. The first is the embedding."""
    content = "A unit vector. The score of two prints is their dot product."
    embedding = Tensor("embedding", ("batch", width), "float32", (-1, 1), "None.", content)
    if kind == CHANNELS:
        content = "The model's output, once you have scaled it to unit length."
        return [dataclasses.replace(embedding, content=content)]
    if kind == CANVAS:
        return [embedding]
    unusable = "0 where the image cannot be used."
    quality = f"The quality of each print, as `fpvit quality` gives it. {unusable}"
    return [
        dataclasses.replace(embedding, content=f"{content} All {unusable}"),
        Tensor("quality", ("batch",), "float32", (0, 100), "None.", quality),
    ]


def input_tensors(kind: str, reads: tuple[str, ...], canvas: CanvasSettings) -> list[Tensor]:
    """Describes the inputs of an export of this kind, for a network that takes `reads`."""
    if kind == PIXELS:
        return [_PIXEL_TENSOR]
    size, cells = canvas.size_px, canvas.size_px // FIELD_CELL_PX
    if kind == CHANNELS:
        shape = "batch", 1 + canvas.map_channels if "map" in reads else 1, size, size
        content = (
            "The canvas's image and then any channels of its minutiae map. Each is divided by 255, "
            "and then normalised with the manifest's `mean` and `std`."
        )
        return [Tensor("image", shape, "float32", None, "0 outside the print.", content)]
    known = [
        Tensor(
            "image",
            ("batch", size, size),
            "uint8",
            (0, 255),
            f"{BACKGROUND} outside the print.",
            "The canvas: the window around the print's centre, resized, with even contrast.",
        ),
        Tensor(
            "map",
            ("batch", size, size, canvas.map_channels),
            "uint8",
            (0, 255),
            "0 away from minutiae.",
            "The minutiae map, times 255.",
        ),
        Tensor(
            "mask",
            ("batch", cells, cells),
            "uint8",
            (0, 1),
            "0 outside the print.",
            "1 on the print.",
        ),
        Tensor(
            "ridge_field",
            ("batch", cells, cells, 3),
            "uint8",
            (0, 255),
            "0 outside the print.",
            "The angle across the ridges in 256ths of a half turn, their clarity in 255ths, and "
            "their number in 1,000 px at 500 ppi.",
        ),
        Tensor(
            "minutiae",
            ("batch", MOST_MINUTIAE, 4),
            "float32",
            None,
            "Rows of 0 after the last minutia.",
            "x and y in canvas pixels, which may lie outside it; the angle in radians, clockwise "
            "on screen, from 0 to 2 pi; quality from 0 to 1. Best first.",
        ),
        Tensor(
            "present",
            ("batch", MOST_MINUTIAE),
            "bool",
            (0, 1),
            "False.",
            "True for the rows of `minutiae` that hold one.",
        ),
    ]
    wanted = {*reads, "present"} if "minutiae" in reads else set(reads)
    return [tensor for tensor in known if tensor.name in wanted]


def with_sizes(tensors: Iterable[Tensor], sizes: dict[str, int]) -> list[Tensor]:
    """Fixes some of the sizes that have a name."""
    return [
        dataclasses.replace(tensor, shape=tuple(sizes.get(str(n), n) for n in tensor.shape))
        for tensor in tensors
    ]


def as_channels(parts: dict[str, np.ndarray], mean: list[float], std: list[float]) -> np.ndarray:
    """Joins a batch of canvases into the input of a timm model, whose channels have these norms."""
    planes = (
        [parts["image"][..., None], parts["map"]] if len(mean) > 1 else [parts["image"][..., None]]
    )
    normalised = (np.concatenate(planes, -1) / WHITE - mean) / std
    return np.ascontiguousarray(normalised.transpose(0, 3, 1, 2), np.float32)


class Preprocessor:
    """Makes the inputs of an exported model from prints.

    Args:
        export: The file or folder that `fpvit export` wrote.
        workers: The number of processes that extract minutiae, as for `fpvit.load`.

    Attributes:
        manifest: The export's description of its inputs, its outputs and its thresholds.
    """

    @checked
    def __init__(self, export: StrPath, *, workers: int | None = None) -> None:
        self.manifest, self._workers = read_manifest(local_path(export)), workers
        self._canvas = CanvasSettings.from_dict(self.manifest["canvas"])
        self._kind = self.manifest["input_kind"]

    @checked
    @takes_options
    def __call__(self, prints: Prints, **options: Unpack[PrintOptions]) -> dict[str, np.ndarray]:
        """Makes the inputs for some prints, none of which `fpvit.embed` may refuse.

        Args:
            prints: One print, a folder of images, or any iterable of those. For an export that
                takes pixels, they must all have one size at 500 ppi, which is the export's own
                if it has one.

        Returns:
            The export's input arrays by name, each with a row for every print.
        """
        sources = each_source(prints, options)
        if self._kind == PIXELS:
            sources = _without_minutiae(sources)
        make = functools.partial(_inputs_and_flaw, canvas=self._canvas, kind=self._kind)
        outcomes = refusing_flawed(
            lambda sources: process_all(make, sources, self._canvas, self._workers),
            sources,
            flaw_of=lambda made: made[1],
        )
        rows = [inputs for inputs, _ in required(outcomes)]
        if not rows:
            raise InputError("No images were given.")
        if len(sizes := sorted({row["image"].shape[1:] for row in rows})) > 1:
            (height, width), (other_height, other_width) = sizes[:2]
            raise InputError(
                f"A batch takes images of one size, and at 500 ppi these include {width} x "
                f"{height} and {other_width} x {other_height} px. Give each size in its own call."
            )
        height, width = self.manifest["inputs"][0]["shape"][-2:]
        if self._kind == PIXELS and isinstance(height, int) and sizes != [(height, width)]:
            raise InputError(
                f"This export takes images of {width} x {height} px, and at 500 ppi these have "
                f"{sizes[0][1]} x {sizes[0][0]}. Export the model with that --size."
            )
        parts = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
        if self._kind == CHANNELS:
            return {"image": as_channels(parts, self.manifest["mean"], self.manifest["std"])}
        return {tensor["name"]: parts[tensor["name"]] for tensor in self.manifest["inputs"]}


def _raw_inputs(
    grey: np.ndarray, minutiae: Minutiae, left: int, top: int, side: int
) -> dict[str, np.ndarray]:
    """Cuts the window at (left, top) from a print at 500 ppi, as a batch of one."""
    image = np.full((side, side), WHITE, np.uint8)
    inside = grey[max(top, 0) : max(top + side, 0), max(left, 0) : max(left + side, 0)]
    y, x = max(-top, 0), max(-left, 0)
    image[y : y + inside.shape[0], x : x + inside.shape[1]] = _as_bytes(inside)
    best = to_iso_rows(minutiae.best(_RAW_SLOTS).shifted(-left, -top))
    rows = np.zeros((_RAW_SLOTS, 3), np.float32)
    rows[: len(best)] = best[:, :3]
    present = np.arange(_RAW_SLOTS) < len(best)
    return {"image": image[None], "minutiae": rows[None], "present": present[None]}


def _as_bytes(grey: np.ndarray) -> np.ndarray:
    return np.rint(WHITE * grey.clip(0, 1)).astype(np.uint8)


def _without_minutiae(sources: Iterable[Source]) -> Iterator[Source]:
    for source in sources:
        if source.minutiae_from != "builtin":
            raise InputError(
                f"{source}: this graph finds the minutiae itself, and cannot take yours. Export "
                "the model with --no-pixels."
            )
        yield source


def _inputs_and_flaw(
    print_: Print, minutiae: Minutiae, canvas: CanvasSettings, kind: str
) -> tuple[dict[str, np.ndarray], str | None]:
    """Makes the inputs of one print as a batch of one, and says what would spoil its vector."""
    made = usable_canvas(print_, minutiae, canvas, mark_faint=True)
    if kind == PIXELS:
        inputs = {"image": _as_bytes(print_.grey)[None]}
    elif kind == _RAW:
        corner = front_end_of(canvas).window_corner(print_, canvas)
        inputs = _raw_inputs(print_.grey, minutiae, *corner, canvas.window_px)
    else:
        inputs = dict(stack([made], list(made)))
    return inputs, flaw_of_vector(made, canvas)
