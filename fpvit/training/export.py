"""Exports a model from wherever it is kept: a bundle, a workdir, a checkpoint or a gallery."""

from pathlib import Path

from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, any_path
from fpvit.inference.export import check_request, write_export
from fpvit.inference.gallery_store import holds_gallery
from fpvit.inference.gallery_upkeep import model_in
from fpvit.inference.model import Model, decode_model, load_model
from fpvit.inference.model_files import holds_model, model_path
from fpvit.networks.table import Fused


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
    check_request(format, out, pixels)
    loaded = _open(model)
    write_export(loaded if member is None else _member(loaded, member), format, out, pixels)
    return out


def _open(model: StrPath | None) -> Model:
    """Loads a model from a gallery, a checkpoint, a bundle or a workdir."""
    path = model_path(model)
    if holds_gallery(path):
        return model_in(path, decode_model)
    if not holds_model(path):
        # Orbax is slow to import.
        from fpvit.inference.checkpoints import find_checkpoint, load_checkpoint

        if checkpoint := find_checkpoint(path):
            return load_checkpoint(checkpoint)
    return load_model(model)


def _member(model: Model, number: int) -> Model:
    """Returns one network of a fused model, without the thresholds that held for the whole."""
    if not isinstance(model.network, Fused):
        raise InputError("--member is for fused models, and this one has a single network.")
    if number not in range(1, len(model.network.members) + 1):
        raise InputError(f"--member must be from 1 to {len(model.network.members)}.")
    network = model.network.members[number - 1]
    return Model(network, model.canvas, model.training["members"][number - 1])
