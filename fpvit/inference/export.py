"""Exports a model for other programs, with its manifest and golden data.

Each export is first checked against the live model on synthetic prints, which become that data.
"""

import contextlib
import dataclasses
import hashlib
import io
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from fpvit import __version__
from fpvit.base.errors import InputError, unknown
from fpvit.base.mesh import local_mesh
from fpvit.base.storage import StrPath, any_path, atomic, encode_json, make_document, write_bytes
from fpvit.data.synthesis.generator import Generator
from fpvit.front_ends.interface import front_end_of
from fpvit.front_ends.sources import Source
from fpvit.inference import export_graphs, export_manifest
from fpvit.inference.export_graphs import Arrays, Runner
from fpvit.inference.export_manifest import CANVAS, PIXELS, WHITE, files_of
from fpvit.inference.extraction import extract
from fpvit.inference.gallery_store import bundle_in, holds_gallery
from fpvit.inference.model import (
    Model,
    decode_model,
    description_of,
    embed_canvases,
    load_model,
    members_of,
    new_bundle,
    require_no_other_files,
)
from fpvit.inference.model_files import DOCUMENT, Bundle, holds_model, model_path
from fpvit.matching.matcher import EMBEDDING
from fpvit.prints.canvas import stack
from fpvit.prints.scans import PPI, Scan

BUNDLE = "bundle"
_GRAPHS = {
    "stablehlo": (export_graphs.encode_stablehlo, export_graphs.open_stablehlo),
    "onnx": (export_graphs.encode_onnx, export_graphs.open_onnx),
}
# The bound for pixels is lower, because rounding may tip a doubtful minutia either way.
_LOWEST_COSINE = {CANVAS: 0.9999, PIXELS: 0.999}
_LARGEST_QUALITY_GAP = 0.5
_BATCHES = (1, 3, 64)
# This is prime, so that rows which a graph takes from the wrong place are unlikely to agree.
_PRINTS = 5
_SEED = 77


class Sample(NamedTuple):
    """A sample is a batch of inputs, with the outputs that fpvit gives for them."""

    inputs: Arrays
    outputs: Arrays

    def rows(self, index: np.ndarray) -> "Sample":
        """Returns a sample of some of the prints."""
        return Sample(*({name: array[index] for name, array in side.items()} for side in self))


def export(
    out: StrPath,
    model: StrPath | None = None,
    *,
    format: str | None = None,
    member: int | None = None,
    pixels: bool | None = None,
) -> Path:
    """Writes a model for other programs, after checking that it agrees with the live one.

    Args:
        out: The file to write, or the folder for a bundle.
        model: A model as for `fpvit.load`, a checkpoint or a gallery.
        format: "onnx", "stablehlo" or "bundle". The default is "onnx", unless `out` ends in
            .stablehlo.
        member: The one network of a fused model to export, counting from 1.
        pixels: Whether the graph takes whole 500 ppi images of any size, and gives a quality too.
            By default it does if the model uses front end 2 and its minutiae. Otherwise the graph
            takes canvases.

    Returns:
        The path of the export.
    """
    out = any_path(out)
    if format is None:
        format = "stablehlo" if out.suffix.lower() == ".stablehlo" else "onnx"
    format = format.lower()
    _check_request(format, out, pixels)
    loaded = _open(model)
    if member is not None:
        if not (members := members_of(loaded)):
            raise InputError("--member is for fused models, and this one has a single network.")
        if member not in range(1, len(members) + 1):
            raise InputError(f"--member must be from 1 to {len(members)}.")
        loaded = members[member - 1]
    _write_export(loaded, format, out, pixels)
    return out


def _open(model: StrPath | None) -> Model:
    """Loads a model from a gallery, a checkpoint, a bundle or a workdir."""
    path = model_path(model)
    if holds_gallery(path):
        return decode_model(bundle_in(path))
    if not holds_model(path):
        # Orbax is slow to import.
        from fpvit.inference.checkpoints import find_checkpoint, load_checkpoint

        if checkpoint := find_checkpoint(path):
            return load_checkpoint(checkpoint)
    return load_model(model)


def _check_request(format: str, out: Path, pixels: bool | None) -> None:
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
    files, mark = files_of(out, False), export_manifest.KIND.encode()
    ours = files.manifest.is_file() and mark in files.manifest.read_bytes()[:100]
    if not ours and (taken := [file for file in (out, *files) if file.exists()]):
        raise InputError(f"{taken[0]} is there, and no export. Choose another --out, or delete it.")


def _write_export(model: Model, format: str, out: Path, pixels: bool | None) -> None:
    """Converts a model, checks the result against the live model, and then writes it to `out`."""
    if format == BUNDLE:
        with new_bundle(out):
            files = model.files()
            function = export_graphs.function_of(decode_model(Bundle(out, files)))
            run, document = export_graphs.runner_of(jax.jit(function)), files.pop(DOCUMENT)
            companions = _checked_companions(model, format, CANVAS, document, run)
            files |= zip((file.name for file in files_of(out, True)), companions, strict=True)
            # The weights go first and mark an unfinished bundle, and model.json completes it.
            for name, content in (files | {DOCUMENT: document}).items():
                write_bytes(out / name, content)
        return
    kind, (encode, open_graph) = input_kind(model, pixels), _GRAPHS[format]
    graph = encode(model, kind)
    companions = _checked_companions(model, format, kind, graph, open_graph(graph))
    # The three files are replaced together, and the manifest's checksum shows if they were not.
    with contextlib.ExitStack() as writes:
        for file, content in zip((out, *files_of(out, False)), (graph, *companions), strict=True):
            writes.enter_context(atomic(file)).write_bytes(content)


def input_kind(model: Model, pixels: bool | None) -> str:
    """Chooses pixels if they are asked for, or if a graph can make the model's usual canvases."""
    front_end = model.canvas.front_end
    if pixels is None:
        origins = model.training.get("minutiae_from") or ["builtin"]
        pixels = front_end == 2 and ("builtin" in origins or not model.network.uses_minutiae)
    if pixels and front_end != 2:
        raise InputError(
            f"--pixels needs a model that was trained on front end 2, and this one uses front end "
            f"{front_end}, which only fpvit can run. Leave out --pixels, or train a model on "
            "shards that were prepared with --canvas.front_end=2."
        )
    return PIXELS if pixels else CANVAS


def self_check(run: Runner, samples: list[Sample], kind: str) -> dict[str, Any]:
    """Runs an export on the samples, and returns a record of how closely it agrees.

    It raises `InputError` unless every embedding and every quality agrees.
    """
    needed, cosines, gaps = _LOWEST_COSINE[kind], [], []
    for inputs, outputs in samples:
        found = run(inputs)
        ours, theirs = outputs["embedding"], found["embedding"]
        # For unit vectors this is the cosine. It also falls if a vector has the wrong length.
        cosine = 1 - ((ours - theirs) ** 2).sum(1).max() / 2 if ours.shape == theirs.shape else 0
        if not cosine >= needed:
            raise InputError(
                f"In a batch of {len(ours)}, the export and the live model have a cosine of "
                f"{cosine:.6f}, and {needed} is needed, so nothing was written. Check that "
                "the weights are finite; else try other versions of JAX and the converter."
            )
        cosines.append(float(cosine))
        if kind == PIXELS:
            gaps.append(float(np.abs(found["quality"] - outputs["quality"]).max()))
            if not gaps[-1] <= _LARGEST_QUALITY_GAP:
                raise InputError(
                    f"The export's quality differs from fpvit's by {gaps[-1]:.1f}, so nothing was "
                    "written. Try other versions of JAX and onnxruntime."
                )
    batches = [len(sample.outputs["embedding"]) for sample in samples]
    record = {"batches": batches, "lowest_cosine": min(cosines), "required_cosine": needed}
    if kind == PIXELS:
        sizes = [sample.inputs["image"].shape[1:] for sample in samples]
        record |= {"image_sizes": sizes, "largest_quality_gap": max(gaps)}
    return record


def _checked_companions(
    model: Model, format: str, kind: str, content: bytes, run: Runner
) -> tuple[bytes, bytes]:
    """Checks an export, and returns its manifest and golden file. `run` runs its `content`."""
    images = np.stack([Generator(_SEED).prints(number, 1)[0].image for number in range(_PRINTS)])
    if kind == PIXELS:
        # The two batches differ in every size. The first ends in a blank image.
        first = np.concatenate([images[1:], np.full_like(images[:1], WHITE)])[:, :-5, :-3]
        samples = [_pixel_sample(model, batch) for batch in (first, images[:1, 70:, 40:])]
        golden = samples[0]
    else:
        golden = _canvas_sample(model, images)
        samples = [golden.rows((size + np.arange(size)) % _PRINTS) for size in _BATCHES]
    record, data = self_check(run, samples, kind), io.BytesIO()
    np.savez_compressed(data, allow_pickle=False, **golden.inputs, **golden.outputs)

    description = description_of(model)
    calibration = description.pop("calibration")
    thresholds = calibration["thresholds"].get(EMBEDDING, {})
    inputs = export_manifest.input_tensors(kind, model.network.reads, model.canvas)
    outputs = export_manifest.output_tensors(kind, model.network.width)
    facts = {
        "export_format": format,
        "input_kind": kind,
        "inputs": list(map(dataclasses.asdict, inputs)),
        "output": dataclasses.asdict(outputs[0]),
        "outputs": list(map(dataclasses.asdict, outputs)),
        "name": model.identity.name,
        **description,
        "thresholds": thresholds,
        "thresholds_set_on": calibration["source"] if thresholds else {},
        "written_with": {"fpvit": __version__, "jax": jax.__version__},
        "self_check": record,
        "sha256": hashlib.sha256(content).hexdigest(),
        "golden_sha256": hashlib.sha256(data.getvalue()).hexdigest(),
    }
    manifest = make_document(export_manifest.KIND, export_manifest.VERSION, facts)
    return encode_json(manifest), data.getvalue()


def _canvas_sample(model: Model, images: np.ndarray) -> Sample:
    """Screens nothing, since a graph that takes canvases embeds whatever it is given."""
    front_end, canvases = front_end_of(model.canvas), []
    for image in images:
        print_ = front_end.make_print(Scan(image / np.float32(WHITE)), PPI)
        minutiae = front_end.find_minutiae(print_)
        canvases.append(front_end.make_canvas(print_, minutiae, model.canvas))
    vectors = embed_canvases(model.network, canvases, local_mesh())
    return Sample(dict(stack(canvases, model.network.reads)), {"embedding": vectors})


def _pixel_sample(model: Model, images: np.ndarray) -> Sample:
    """Gives zeros for each image that `embed` refuses."""
    sources = [Source(str(number), "", PPI, image=image) for number, image in enumerate(images)]
    vectors = np.zeros((len(images), model.network.width), np.float32)
    quality = np.zeros(len(images), np.float32)
    for row, outcome in enumerate(extract(model, sources, workers=1, label=None, bare=True)):
        if template := outcome.product:
            vectors[row], quality[row] = template.embedding, template.quality
    return Sample({"image": images.copy()}, {"embedding": vectors, "quality": quality})
