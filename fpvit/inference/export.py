"""Checks an export against the live model, and writes it with its manifest and test data."""

import contextlib
import dataclasses
import io
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, UInt8

from fpvit import __version__
from fpvit.base.checksums import sha256_of
from fpvit.base.errors import InputError, unknown
from fpvit.base.mesh import local_mesh
from fpvit.base.storage import atomic, encode_json, make_document, write_bytes
from fpvit.data.synthesis.generator import Generator
from fpvit.front_ends.interface import front_end_of
from fpvit.front_ends.sources import Source, make_canvases
from fpvit.inference import export_graphs, export_manifest
from fpvit.inference.export_graphs import (
    PixelRunner,
    Runner,
    require_pixels_are_possible,
    suits_pixels,
)
from fpvit.inference.export_manifest import CANVAS, PIXELS, WHITE
from fpvit.inference.forward import embed_canvases, embed_each
from fpvit.inference.model import (
    Model,
    description_of,
    load_model,
    new_bundle,
    require_no_other_files,
    save_model,
)
from fpvit.inference.model_files import DOCUMENT, EMBEDDING
from fpvit.prints.canvas import stack
from fpvit.prints.scans import PPI, Scan

# Compares an export with the live model on synthetic prints, which also become its golden data.

LOWEST_COSINE = 0.9999
BATCHES = (1, 3, 64)
# This is prime, so that rows which a graph takes from the wrong place are unlikely to agree.
_PRINTS = 5
_SEED = 77


@dataclass(frozen=True)
class Golden:
    """Golden data are sample inputs of an export, with the embeddings that it must give."""

    inputs: dict[str, np.ndarray]
    embeddings: np.ndarray

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The content of the golden file."""
        return self.inputs | {"embedding": self.embeddings}


def synthetic_images() -> list[np.ndarray]:
    """Returns the images that an export is checked on. They have one size, and are at 500 ppi."""
    return [Generator(_SEED).prints(number, 1)[0].image for number in range(_PRINTS)]


def make_golden(model: Model) -> Golden:
    """Makes the golden data from synthetic prints."""
    front_end, made = front_end_of(model.canvas), []
    for image in synthetic_images():
        print_ = front_end.make_print(Scan(image / np.float32(255)), 500)
        minutiae = front_end.find_minutiae(print_)
        made.append(front_end.make_canvas(print_, minutiae, model.canvas))
    live = embed_canvases(model.network, made, local_mesh())
    return Golden(dict(stack(made, model.network.reads)), live)


def self_check(run: Runner, golden: Golden) -> dict[str, Any]:
    """Runs an export on the golden data, and returns a record of how closely it agrees.

    It raises `InputError` unless every row of every batch agrees.
    """
    lowest = 1.0
    for batch in BATCHES:
        rows = (batch + np.arange(batch)) % _PRINTS
        found = run({name: array[rows] for name, array in golden.inputs.items()})
        lowest = min(lowest, lowest_cosine(found, golden.embeddings[rows], LOWEST_COSINE))
    return {
        "batches": list(BATCHES),
        "lowest_cosine": lowest,
        "required_cosine": LOWEST_COSINE,
    }


def lowest_cosine(found: np.ndarray, wanted: np.ndarray, needed: float) -> float:
    """Returns the worst agreement between two batches, and raises `InputError` if it is too low."""
    # For unit vectors this is the cosine. It also falls if a vector has the wrong length.
    cosine = 1 - ((found - wanted) ** 2).sum(1).max() / 2 if found.shape == wanted.shape else 0
    if not cosine >= needed:
        raise InputError(
            f"In a batch of {len(wanted)}, the export and the live model have a cosine of "
            f"{cosine:.6f}, and {needed} is needed, so nothing was written. Check that "
            "the weights are finite; else try other versions of JAX and the converter."
        )
    return float(cosine)


# Compares an export that takes whole images with what fpvit makes of the same images.

# This is lower than for a canvas, because rounding may tip a doubtful minutia either way.
LOWEST_PIXEL_COSINE = 0.999
LARGEST_QUALITY_GAP = 0.5


class Sample(NamedTuple):
    """A sample is a batch of images, with the outputs that fpvit gives for them."""

    image: UInt8[np.ndarray, "batch height width"]
    embedding: Float[np.ndarray, "batch length"]
    quality: Float[np.ndarray, " batch"]


def make_samples(model: Model) -> list[Sample]:
    """Makes two batches that differ in every size. The first ends in a blank image."""
    prints = np.stack(synthetic_images())
    first = np.concatenate([prints[1:, :-5, :-3], np.full_like(prints[:1, :-5, :-3], WHITE)])
    return [_sample(model, images) for images in (first, prints[:1, 70:, 40:])]


def check_samples(run: PixelRunner, samples: list[Sample]) -> dict[str, Any]:
    """Runs an export on the samples, and returns a record of how closely it agrees.

    It raises `InputError` unless every embedding and every quality agrees.
    """
    cosines, gaps = [], []
    for sample in samples:
        found = run(sample.image)
        cosines.append(lowest_cosine(found["embedding"], sample.embedding, LOWEST_PIXEL_COSINE))
        gaps.append(float(np.abs(found["quality"] - sample.quality).max()))
        if not gaps[-1] <= LARGEST_QUALITY_GAP:
            raise InputError(
                f"The export's quality differs from fpvit's by {gaps[-1]:.1f}, so nothing was "
                "written. Try other versions of JAX and onnxruntime."
            )
    return {
        "batches": [len(sample.image) for sample in samples],
        "image_sizes": [sample.image.shape[1:] for sample in samples],
        "lowest_cosine": min(cosines),
        "required_cosine": LOWEST_PIXEL_COSINE,
        "largest_quality_gap": max(gaps),
    }


def _sample(model: Model, images: UInt8[np.ndarray, "batch height width"]) -> Sample:
    sources = [Source(str(number), "", PPI, image=image) for number, image in enumerate(images)]
    outcomes = list(make_canvases(sources, model.canvas, workers=1))
    vectors = embed_each(model.network, (outcome.product for outcome in outcomes), local_mesh())
    rows = [np.zeros(model.network.width) if vector is None else vector for vector in vectors]
    qualities = [0 if outcome.failure else outcome.quality for outcome in outcomes]
    return Sample(np.array(images), np.array(rows, np.float32), np.array(qualities, np.float32))


# Writes an export, once it has passed its check, with its manifest and golden data.

BUNDLE = "bundle"
_GRAPHS = {
    "stablehlo": (export_graphs.encode_stablehlo, export_graphs.open_stablehlo),
    "onnx": (export_graphs.encode_onnx, export_graphs.open_onnx),
}
_PIXEL_GRAPHS = {
    "stablehlo": (export_graphs.encode_pixel_stablehlo, export_graphs.open_pixel_stablehlo),
    "onnx": (export_graphs.encode_pixel_onnx, export_graphs.open_pixel_onnx),
}


def check_request(format: str, out: Path, pixels: bool | None) -> None:
    """Refuses the mistakes that show before a model is loaded."""
    if format == BUNDLE:
        if pixels:
            raise InputError("--pixels is for graphs. Choose --format onnx or stablehlo.")
        if out.is_file():
            raise InputError(f"{out} is a file, and a bundle is a folder. Choose another --out.")
        require_no_other_files(out)
        return
    if format not in _GRAPHS:
        raise unknown("export format", format, [BUNDLE, *_GRAPHS])
    if format == "onnx":
        export_graphs.require_onnx()
    if out.is_dir():
        raise InputError(f"{out} is a folder. Name a file, such as {out / f'model.{format}'}")
    files = export_manifest.files_of(out, False)
    ours = (
        files.manifest.is_file()
        and export_manifest.KIND.encode() in files.manifest.read_bytes()[:100]
    )
    if not ours and (taken := [file for file in (out, *files) if file.exists()]):
        raise InputError(f"{taken[0]} is there, and no export. Choose another --out, or delete it.")


def write_export(model: Model, format: str, out: Path, pixels: bool | None) -> None:
    """Converts a model, checks the result against the live model, and then writes it to `out`."""
    if pixels is None:
        pixels = format != BUNDLE and suits_pixels(model)
    elif pixels:
        require_pixels_are_possible(model.canvas)
    kind = PIXELS if pixels else CANVAS
    tensors = export_manifest.input_tensors(kind, model.network.reads, model.canvas)
    facts = _facts(model, format, kind, tensors)
    if kind == PIXELS:
        samples, (convert, load) = make_samples(model), _PIXEL_GRAPHS[format]
        content = convert(model)
        facts["self_check"] = check_samples(load(content), samples)
        _write_graph(content, out, samples[0]._asdict(), facts)
        return
    golden = make_golden(model)
    if format == BUNDLE:
        with new_bundle(out):
            _write_bundle(model, out, golden, facts)
        return
    encode, open_ = _GRAPHS[format]
    content = encode(model, tensors)
    facts["self_check"] = self_check(open_(content), golden)
    _write_graph(content, out, golden.arrays, facts)


def _facts(
    model: Model, format: str, kind: str, tensors: list[export_manifest.Tensor]
) -> dict[str, Any]:
    """Returns the part of the manifest that is known before the model is converted."""
    description = description_of(model)
    calibration = description.pop("calibration")
    thresholds = calibration["thresholds"].get(EMBEDDING, {})
    outputs = list(
        map(dataclasses.asdict, export_manifest.output_tensors(kind, model.network.width))
    )
    return {
        "export_format": format,
        "input_kind": kind,
        "inputs": list(map(dataclasses.asdict, tensors)),
        "output": outputs[0],
        "outputs": outputs,
        "name": model.identity.name,
        **description,
        "thresholds": thresholds,
        "thresholds_set_on": calibration["source"] if thresholds else {},
        "written_with": {"fpvit": __version__, "jax": jax.__version__},
    }


def _write_graph(
    content: bytes, out: Path, golden: dict[str, np.ndarray], facts: dict[str, Any]
) -> None:
    files = export_manifest.files_of(out, False)
    # The three files are replaced together, and the manifest's checksum shows if they were not.
    with contextlib.ExitStack() as stack:
        graph, data, text = (stack.enter_context(atomic(f)) for f in (out, *reversed(files)))
        graph.write_bytes(content)
        data.write_bytes(_encode_golden(golden))
        text.write_bytes(_encode_manifest(facts, graph, data))


def _write_bundle(model: Model, out: Path, golden: Golden, facts: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as name:
        draft = Path(name)
        save_model(model, draft)
        function = jax.jit(export_graphs.function_of(load_model(draft)))
        facts["self_check"] = self_check(lambda inputs: np.asarray(function(**inputs)), golden)
        files = export_manifest.files_of(draft, True)
        files.golden.write_bytes(_encode_golden(golden.arrays))
        files.manifest.write_bytes(_encode_manifest(facts, draft / DOCUMENT, files.golden))
        # The weights go first and mark an unfinished bundle. model.json goes last and completes it.
        for file in (*draft.glob("*.safetensors"), *files, draft / DOCUMENT):
            write_bytes(out / file.name, file.read_bytes())


def _encode_golden(golden: dict[str, np.ndarray]) -> bytes:
    content = io.BytesIO()
    np.savez_compressed(content, allow_pickle=False, **golden)
    return content.getvalue()


def _encode_manifest(facts: dict[str, Any], subject: Path, golden: Path) -> bytes:
    content = facts | {"sha256": sha256_of(subject), "golden_sha256": sha256_of(golden)}
    return encode_json(make_document(export_manifest.KIND, export_manifest.VERSION, content))
