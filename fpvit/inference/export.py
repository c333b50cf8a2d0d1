"""Exports a model for other programs, with its manifest and golden data.

Each export is first checked against the live model on synthetic prints, which become that data.
"""

import contextlib
import dataclasses
import hashlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image

from fpvit import __version__
from fpvit.base import storage
from fpvit.base.checksums import OF_FILES, sha256_of
from fpvit.base.errors import InputError, unknown
from fpvit.base.mesh import local_mesh
from fpvit.base.storage import StrPath
from fpvit.data.synthesis.generator import Generator
from fpvit.front_ends.interface import front_end_of
from fpvit.front_ends.sources import Source
from fpvit.inference import export_graphs, export_manifest, export_matcher, export_tensorflow
from fpvit.inference.export_graphs import Arrays, Runner
from fpvit.inference.export_manifest import (
    BUNDLE,
    CANVAS,
    CHANNELS,
    LITERT,
    MAIN_FILES,
    ONNX,
    PIXELS,
    SAVEDMODEL,
    STABLEHLO,
    TIMM,
    WHITE,
    Tensor,
    files_of,
    matcher_file_of,
)
from fpvit.inference.export_matcher import PAIRS
from fpvit.inference.export_tensorflow import EXACT
from fpvit.inference.extraction import extract
from fpvit.inference.gallery_store import bundle_in, holds_gallery
from fpvit.inference.model import (
    Model,
    assemble,
    decode_model,
    description_of,
    embed_canvases,
    load_model,
    members_of,
    new_bundle,
    require_no_other_files,
)
from fpvit.inference.model_card import CARD, for_sharing, model_card
from fpvit.inference.model_files import Bundle, holds_model, model_path
from fpvit.matching.matcher import EMBEDDING
from fpvit.networks import published
from fpvit.prints.canvas import stack
from fpvit.prints.files import as_raw_size
from fpvit.prints.scans import MAX_SIDE_PX, MIN_SIDE_PX, PPI, Scan

_FORMATS = (ONNX, STABLEHLO, SAVEDMODEL, LITERT, TIMM, BUNDLE)
_SUFFIXES = {ONNX: ".onnx", STABLEHLO: ".stablehlo", LITERT: ".tflite"}  # These formats are files.
_GRAPHS = {
    STABLEHLO: (export_graphs.encode_stablehlo, export_graphs.open_stablehlo),
    ONNX: (export_graphs.encode_onnx, export_graphs.open_onnx),
}
# The bound for pixels is lower, because rounding may tip a doubtful minutia either way.
_LOWEST_COSINE = {CANVAS: 0.9999, CHANNELS: 0.9999, PIXELS: 0.999}
_LOWEST_COSINE_IF_SMALLER = 0.99
_WEIGHTS = (EXACT, "float16", "int8")
_LARGEST_QUALITY_GAP = 0.5
_BATCHES = (1, 3, 64)
# This is prime, so that rows which a graph takes from the wrong place are unlikely to agree.
_PRINTS = 5
_SEED = 77


class _Request(NamedTuple):
    """A request holds the choices of `export`, once they are known to suit each other."""

    format: str
    kind: str
    size: tuple[int, int] | None  # This is the width and the height.
    weights: str
    matcher: bool


class _Converted(NamedTuple):
    """This tuple holds an export's content by its path, and a runner for each of its graphs."""

    files: dict[Path, bytes]
    runners: dict[str, Runner]  # The key is the graph's kind of input.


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
    size: str | tuple[int, int] | None = None,
    weights: str = EXACT,
    matcher: bool = False,
) -> Path:
    """Writes a model for other programs, after checking that it agrees with the live one.

    Args:
        out: The file to write, or the folder for "savedmodel", "timm" and "bundle".
        model: A model as for `fpvit.load`, a checkpoint or a gallery.
        format: "onnx", "stablehlo", "savedmodel", "litert", "timm" or "bundle". The default is
            "onnx", unless `out` ends in .stablehlo or .tflite.
        member: The one network of a fused model to export, counting from 1.
        pixels: Whether the graph takes whole 500 ppi images, and gives a quality too. By default it
            does if the model uses front end 2 and its minutiae. Otherwise it takes canvases.
        size: The one size of image that the graph takes, as (width, height) or as text such as
            "256x360". "litert" needs it, "savedmodel" allows it, and other graphs take any size.
        weights: "float16" or "int8" makes a "litert" file smaller, and its vectors less exact.
        matcher: Whether the graph gives templates too, and a second graph decides on pairs of
            them as `compare` does.

    Returns:
        The path of the export.
    """
    out = storage.any_path(out)
    if format is None:
        format = next((key for key, end in _SUFFIXES.items() if end == out.suffix.lower()), ONNX)
    format, weights, sides = format.lower(), weights.lower(), _as_size(size)
    _check_choices(format, pixels, sides, weights, matcher)
    _check_place(format, out)
    loaded = _open(model)
    if member is not None:
        if not (members := members_of(loaded)):
            raise InputError("--member is for fused models, and this one has a single network.")
        if member not in range(1, len(members) + 1):
            raise InputError(f"--member must be from 1 to {len(members)}.")
        loaded = members[member - 1]
    kind = {BUNDLE: CANVAS, TIMM: CHANNELS}.get(format) or input_kind(loaded, pixels)
    if sides and kind != PIXELS:
        raise InputError("--size is for graphs that take pixels, and this one takes canvases.")
    if not sides and kind == PIXELS and format == LITERT:
        raise InputError(
            "A LiteRT graph takes images of one size. Give the width and height of your sensor's "
            "images at 500 ppi, as in --size 256x360"
        )
    if matcher:
        export_matcher.require_matcher(loaded, kind)
    write = _write_folder if format in MAIN_FILES else _write_files
    write(for_sharing(loaded), _Request(format, kind, sides, weights, matcher), out)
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


def _as_size(given: object) -> tuple[int, int] | None:
    with contextlib.suppress(InputError):
        size = as_raw_size(given)
        if size is None or MIN_SIDE_PX <= min(size) <= max(size) <= MAX_SIDE_PX:
            return size
    raise InputError(
        f"--size must be a width and a height from {MIN_SIDE_PX} to {MAX_SIDE_PX:,} pixels, such "
        f"as 256x360, not '{str(given)[:40]}'."
    )


def _check_choices(
    format: str, pixels: bool | None, size: object, weights: str, matcher: bool
) -> None:
    """Refuses the choices that do not suit a format, before a model is loaded."""
    if format not in _FORMATS:
        raise unknown("export format", format, _FORMATS)
    if weights not in _WEIGHTS:
        raise unknown("type of --weights", weights, _WEIGHTS)
    if format in (BUNDLE, TIMM) and (pixels or matcher):
        raise InputError(
            f"{'--pixels' if pixels else '--matcher'} is for graphs. Choose --format onnx, "
            "stablehlo, savedmodel or litert."
        )
    if size and format not in (LITERT, SAVEDMODEL):
        raise InputError(f"--size is for litert and savedmodel. Leave it out for {format}.")
    if weights != EXACT and format != LITERT:
        raise InputError(f"--weights {weights} is for --format litert.")
    if weights != EXACT and matcher:
        raise InputError(
            f"With --weights {weights}, --matcher would not decide as fpvit does. Leave out either."
        )
    if format == ONNX:
        export_graphs.require_onnx()
    if format in (LITERT, SAVEDMODEL):
        export_tensorflow.require_tensorflow(format, weights)


def _check_place(format: str, out: Path) -> None:
    """Refuses an `out` that no model could be exported to."""
    if format in MAIN_FILES:
        if out.is_file():
            raise InputError(f"{out} is a file, and {format} is a folder. Choose another --out.")
        if (out / MAIN_FILES[format]).exists():
            raise InputError(f"{out} holds a model already. Choose another --out, or delete it.")
        require_no_other_files(out)
        storage.require_writable(out)
        return
    if out.is_dir():
        example = out / f"model{_SUFFIXES[format]}"
        raise InputError(f"{out} is a folder. Name a file, such as {example}")
    files, mark = files_of(out, False), export_manifest.KIND.encode()
    ours = files.manifest.is_file() and mark in files.manifest.read_bytes()[:100]
    if not ours and (taken := [file for file in (out, *files) if file.exists()]):
        raise InputError(f"{taken[0]} is there, and no export. Choose another --out, or delete it.")
    storage.require_writable(out.parent)


def _write_folder(model: Model, request: _Request, out: Path) -> None:
    """Writes an export that is a folder. Its main file comes last, and completes it."""
    files, main = _checked_files(model, request, out), out / MAIN_FILES[request.format]
    with new_bundle(out):
        for file in sorted(files, key=lambda file: file == main):
            storage.write_bytes(file, files[file], public=_is_public(model))


def _write_files(model: Model, request: _Request, out: Path) -> None:
    """Writes an export that is a file with its companions, in place of one of the same model."""
    _replaceable(model, request, out)
    files = _checked_files(model, request, out)
    old = _replaceable(model, request, out)  # Something may have appeared meanwhile.
    # The files are replaced together, and the manifest's checksums show if they were not.
    with contextlib.ExitStack() as writes:
        for file, content in files.items():
            scratch = storage.atomic(file, public=_is_public(model), may_replace=old.__contains__)
            writes.enter_context(scratch).write_bytes(content)
    for file in old - set(files):
        file.unlink()


def _is_public(model: Model) -> bool:
    """Tells whether the weights are packaged ones. Any others may reveal their training prints."""
    return model.identity.name is not None


def _replaceable(model: Model, request: _Request, out: Path) -> set[Path]:
    """Returns the files of an earlier export at `out`, and refuses what else is in the way."""
    _check_place(request.format, out)
    old = {out, *files_of(out, False)}
    if out.exists():

        def is_of_this_model(file: Path) -> bool:
            manifest, identity = export_manifest.read_manifest(file), model.identity
            for other, digest in export_manifest.other_digests(file, manifest).items():
                if other.is_file() and sha256_of(other) == digest:
                    old.add(other)
            if "identity" in manifest:
                return bool(manifest["identity"] == identity.digest)
            return identity.name is not None and manifest.get("name") == identity.name

        storage.require_replaceable(out, is_of_this_model)
    if request.matcher:
        storage.require_replaceable(matcher_file_of(out), old.__contains__)
    return {file for file in old if file.exists()}


@contextlib.contextmanager
def _converted(model: Model, request: _Request, out: Path) -> Iterator[_Converted]:
    """Converts a model. The runners take their weights from the files, and last for the block."""
    format, kind = request.format, request.kind
    graphs = {kind: _inputs(model, request)}
    if request.matcher:
        graphs[PAIRS] = _sized(export_matcher.input_tensors(model), request)
    places = {kind: out, PAIRS: matcher_file_of(out)} if format in _SUFFIXES else {}
    with contextlib.ExitStack() as resources:
        if format in _GRAPHS:
            encode, open_graph = _GRAPHS[format]
            files = {name: encode(model, name, request.matcher) for name in graphs}
            runners = {name: open_graph(content) for name, content in files.items()}
        elif format == BUNDLE:
            files = model.files() | {CARD: model_card(model)}
            runners = {kind: _runner_in_jax(decode_model(Bundle(out, files)))}
        elif format == TIMM:
            files = published.encode_timm(model.network, model.canvas)
            runners = {kind: _runner_of_timm(model, files, out)}
        else:
            in_tensorflow = export_tensorflow.converted(model, format, graphs, request.weights)
            files, runners = resources.enter_context(in_tensorflow)
        yield _Converted({places.get(name, out / name): files[name] for name in files}, runners)


def _runner_in_jax(model: Model) -> Runner:
    return export_graphs.runner_of(jax.jit(export_graphs.function_of(model)))


def _runner_of_timm(model: Model, files: dict[str, bytes], out: Path) -> Runner:
    """Reads the files back as any model of timm is read, so that the check needs no PyTorch."""
    theirs = published.decode_published(files.__getitem__, out)
    weights = published.convert(theirs, model.network.config, model.canvas)
    run = _runner_in_jax(assemble(description_of(model), lambda: weights, out))
    mean, std = (np.float32(theirs.config["pretrained_cfg"][key]) for key in ("mean", "std"))

    def from_channels(inputs: Arrays) -> Arrays:
        planes = WHITE * (inputs["image"].transpose(0, 2, 3, 1) * std + mean)
        return run({"image": planes[..., 0], "map": planes[..., 1:]})

    return from_channels


def _inputs(model: Model, request: _Request) -> list[Tensor]:
    tensors = export_manifest.input_tensors(request.kind, model.network.reads, model.canvas)
    return _sized(tensors, request)


def _sized(tensors: list[Tensor], request: _Request) -> list[Tensor]:
    """Fixes the sizes that are not free in this export."""
    sizes = {"batch": 1} if request.format == LITERT else {}
    if request.size:
        sizes["width"], sizes["height"] = request.size
    return export_manifest.with_sizes(tensors, sizes)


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


def self_check(
    run: Runner, samples: list[Sample], kind: str, weights: str = EXACT
) -> dict[str, Any]:
    """Runs an export on the samples, and returns a record of how closely it agrees.

    It raises `InputError` unless every embedding and every quality agrees.
    """
    needed, remedy = _LOWEST_COSINE[kind], "other versions of JAX and the converter"
    if weights != EXACT:
        needed, remedy = _LOWEST_COSINE_IF_SMALLER, "larger --weights"
    cosines, gaps = [], []
    for inputs, outputs in samples:
        found = run(inputs)
        ours, theirs = outputs["embedding"], found["embedding"]
        # For unit vectors this is the cosine. It also falls if a vector has the wrong length.
        cosine = 1 - ((ours - theirs) ** 2).sum(1).max() / 2 if ours.shape == theirs.shape else 0
        if not cosine >= needed:
            raise InputError(
                f"In a batch of {len(ours)}, the export and the live model have a cosine of "
                f"{cosine:.6f}, and {needed} is needed, so nothing was written. Check that "
                f"the weights are finite; else try {remedy}."
            )
        cosines.append(float(cosine))
        if kind == PIXELS:
            gaps.append(float(np.abs(found["quality"] - outputs["quality"]).max()))
            if not gaps[-1] <= _LARGEST_QUALITY_GAP:
                raise InputError(
                    f"The export's quality differs from fpvit's by {gaps[-1]:.1f}, so nothing was "
                    f"written. Try {remedy}."
                )
    batches = list(dict.fromkeys(len(sample.outputs["embedding"]) for sample in samples))
    record = {"batches": batches, "lowest_cosine": min(cosines), "required_cosine": needed}
    if kind == PIXELS:
        sizes = list(dict.fromkeys(sample.inputs["image"].shape[1:] for sample in samples))
        record |= {"image_sizes": sizes, "largest_quality_gap": max(gaps)}
    return record


def _checked_files(model: Model, request: _Request, out: Path) -> dict[Path, bytes]:
    """Converts and checks a model, and returns the export with its manifest and golden file."""
    is_folder, facts = request.format in MAIN_FILES, _description(model, request)
    if request.format == TIMM:
        published.require_expressible(model.network.config)
    golden, samples = _samples(model, request)
    arrays, data = golden.inputs | golden.outputs, io.BytesIO()
    with _converted(model, request, out) as (files, runners):
        run = runners[request.kind]
        facts["self_check"] = self_check(run, samples, request.kind, request.weights)
        if request.matcher:
            shape = golden.inputs["image"].shape[1:]
            checked, pairs = export_matcher.checked(model, run, runners[PAIRS], shape)
            inputs = _sized(export_matcher.input_tensors(model), request)
            facts["matcher"] = checked | _listed(inputs, _sized(export_matcher.OUTPUTS, request))
            arrays |= pairs
    np.savez_compressed(data, allow_pickle=False, **arrays)

    digests = {file: hashlib.sha256(content).hexdigest() for file, content in files.items()}
    facts["sha256"] = digests.pop(out / MAIN_FILES[request.format] if is_folder else out)
    facts["golden_sha256"] = hashlib.sha256(data.getvalue()).hexdigest()
    if request.format in (SAVEDMODEL, TIMM):  # A bundle's model.json has the digest of its weights.
        facts[OF_FILES] = {file.relative_to(out).as_posix(): digests[file] for file in digests}
    elif request.matcher:
        facts["matcher"]["sha256"] = digests[matcher_file_of(out)]
    manifest = storage.make_document(export_manifest.KIND, export_manifest.VERSION, facts)
    companions = storage.encode_json(manifest), data.getvalue()
    return files | dict(zip(files_of(out, is_folder), companions, strict=True))


def _description(model: Model, request: _Request) -> dict[str, Any]:
    """Returns the part of the manifest that is known before the export is made."""
    description = description_of(model)
    calibration = description.pop("calibration")
    thresholds = calibration["thresholds"].get(EMBEDDING, {})
    inputs = _inputs(model, request)
    outputs = export_manifest.output_tensors(request.kind, model.network.width)
    if request.matcher:
        outputs.append(export_matcher.template_tensor(model))
    tensors = _listed(inputs, _sized(outputs, request))
    facts = {
        "export_format": request.format,
        "input_kind": request.kind,
        **tensors,
        "output": tensors["outputs"][0],
        "name": model.identity.name,
        "identity": model.identity.digest,
        **description,
        "thresholds": thresholds,
        "thresholds_set_on": calibration["source"] if thresholds else {},
        "written_with": {"fpvit": __version__, "jax": jax.__version__},
    }
    if request.format == LITERT:
        facts["weights"] = request.weights
    if request.format == TIMM:
        facts |= _timm_normalisation(model)
    return facts


def _listed(inputs: list[Tensor], outputs: list[Tensor]) -> dict[str, list[dict[str, Any]]]:
    sides = {"inputs": inputs, "outputs": outputs}
    return {side: list(map(dataclasses.asdict, tensors)) for side, tensors in sides.items()}


def _timm_normalisation(model: Model) -> dict[str, list[float]]:
    has_map = "map" in model.network.reads
    return published.timm_normalisation(1 + model.canvas.map_channels if has_map else 1)


def _samples(model: Model, request: _Request) -> tuple[Sample, list[Sample]]:
    """Returns the golden data, and the batches on which an export is checked."""
    images = np.stack([Generator(_SEED).prints(number, 1)[0].image for number in range(_PRINTS)])
    if request.kind == CHANNELS:
        parts, outputs = _canvas_sample(model, images)
        image = export_manifest.as_channels(parts, **_timm_normalisation(model))
        golden = Sample({"image": image}, outputs)
        samples = [golden]
    elif request.kind == CANVAS:
        golden = _canvas_sample(model, images)
        samples = [golden.rows((size + np.arange(size)) % _PRINTS) for size in _BATCHES]
    else:
        # The two batches differ in every size that is free. The first ends in a blank image.
        first = np.concatenate([images[1:], np.full_like(images[:1], WHITE)])[:, :-5, :-3]
        batches = [first, images[:1, 70:, 40:]]
        if request.size:
            batches = [_framed(batch, request.size) for batch in batches]
        golden, _ = samples = [_pixel_sample(model, batch) for batch in batches]
        if request.size and not request.matcher and not golden.outputs["embedding"].any():
            raise InputError(
                "Images of {} x {} px show too little of a finger for a bare vector, so this graph "
                "would give only zeros. Give the size at 500 ppi. For a small sensor, add "
                "--matcher.".format(*request.size)
            )
    if request.format == LITERT:
        samples = [golden.rows(np.array([row])) for row in range(_PRINTS)]
    return golden, samples


def _framed(images: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Cuts or pads images around their middle, as a sensor of this width and height would."""
    frames = [Image.new("L", size, WHITE) for _ in images]
    for frame, image in zip(frames, map(Image.fromarray, images), strict=True):
        frame.paste(image, ((frame.width - image.width) // 2, (frame.height - image.height) // 2))
    return np.stack([np.asarray(frame) for frame in frames])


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
