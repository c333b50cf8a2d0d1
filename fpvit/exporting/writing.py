"""Writes an export, once it has passed its check, with its manifest and golden data."""

import contextlib
import dataclasses
import io
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fpvit import __version__
from fpvit.canvas.arrays import Arrays
from fpvit.errors import InputError, unknown
from fpvit.exporting import graphs, manifest, pixel_graphs
from fpvit.exporting.checking import Golden, make_golden, self_check
from fpvit.exporting.manifest import CANVAS, PIXELS
from fpvit.exporting.pixel_checks import check_samples, make_samples
from fpvit.exporting.pixels import require_pixels_are_possible, suits_pixels
from fpvit.files.checksums import sha256_of
from fpvit.files.storage import atomic, encode_json, make_document, write_bytes
from fpvit.models.bundle import (
    Model,
    description_of,
    load_model,
    new_bundle,
    require_no_other_files,
    save_model,
)
from fpvit.models.bundle_files import DOCUMENT
from fpvit.models.calibration import EMBEDDING

BUNDLE = "bundle"
_GRAPHS = {
    "stablehlo": (graphs.encode_stablehlo, graphs.open_stablehlo),
    "onnx": (graphs.encode_onnx, graphs.open_onnx),
}
_PIXEL_GRAPHS = {
    "stablehlo": (pixel_graphs.encode_stablehlo, pixel_graphs.open_stablehlo),
    "onnx": (pixel_graphs.encode_onnx, pixel_graphs.open_onnx),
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
        graphs.require_onnx()
    if out.is_dir():
        raise InputError(f"{out} is a folder. Name a file, such as {out / f'model.{format}'}")
    files = manifest.files_of(out, False)
    ours = files.manifest.is_file() and manifest.KIND.encode() in files.manifest.read_bytes()[:100]
    if not ours and (taken := [file for file in (out, *files) if file.exists()]):
        raise InputError(f"{taken[0]} is there, and no export. Choose another --out, or delete it.")


def write_export(model: Model, format: str, out: Path, pixels: bool | None) -> None:
    """Converts a model, checks the result against the live model, and then writes it to `out`."""
    if pixels is None:
        pixels = format != BUNDLE and suits_pixels(model)
    elif pixels:
        require_pixels_are_possible(model.canvas)
    kind = PIXELS if pixels else CANVAS
    tensors = manifest.input_tensors(kind, model.network.reads, model.canvas)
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


def _facts(model: Model, format: str, kind: str, tensors: list[manifest.Tensor]) -> dict[str, Any]:
    """Returns the part of the manifest that is known before the model is converted."""
    description = description_of(model)
    calibration = description.pop("calibration")
    thresholds = calibration["thresholds"].get(EMBEDDING, {})
    outputs = list(map(dataclasses.asdict, manifest.output_tensors(kind, model.network.width)))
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


def _write_graph(content: bytes, out: Path, golden: Arrays, facts: dict[str, Any]) -> None:
    files = manifest.files_of(out, False)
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
        function = jax.jit(graphs.function_of(load_model(draft)))
        facts["self_check"] = self_check(lambda inputs: np.asarray(function(**inputs)), golden)
        files = manifest.files_of(draft, True)
        files.golden.write_bytes(_encode_golden(golden.arrays))
        files.manifest.write_bytes(_encode_manifest(facts, draft / DOCUMENT, files.golden))
        # The weights go first and mark an unfinished bundle. model.json goes last and completes it.
        for file in (*draft.glob("*.safetensors"), *files, draft / DOCUMENT):
            write_bytes(out / file.name, file.read_bytes())


def _encode_golden(golden: Arrays) -> bytes:
    content = io.BytesIO()
    np.savez_compressed(content, **golden)
    return content.getvalue()


def _encode_manifest(facts: dict[str, Any], subject: Path, golden: Path) -> bytes:
    content = facts | {"sha256": sha256_of(subject), "golden_sha256": sha256_of(golden)}
    return encode_json(make_document(manifest.KIND, manifest.VERSION, content))
