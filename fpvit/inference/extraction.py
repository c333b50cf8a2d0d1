"""Takes an input to a template, by the one route that every command uses.

    source -> print -> canvas -> network -> template

`extract` takes the whole route. Prepared shards hold canvases already, so they join it at
`extract_from_canvases`. Both are streams, whose memory does not grow with the number of prints.
"""

import contextlib
import functools
import hashlib
import io
import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from fpvit.base.errors import InputError
from fpvit.base.machine import accelerator_count, cores_then_devices, is_equipped
from fpvit.base.storage import StrPath
from fpvit.base.terminal import progress
from fpvit.front_ends.interface import Print
from fpvit.front_ends.sources import (
    FEWEST_MINUTIAE,
    IMAGE,
    MINUTIAE_FILE,
    OVERRIDE,
    TEMPLATE,
    Outcome,
    Source,
    make_canvases,
    process_all,
    usable_canvas,
)
from fpvit.inference import model_files
from fpvit.inference.model_files import BaseModel, Bundle, HostModel
from fpvit.inference.scoring import require_one_model
from fpvit.inference.template import NO_MODEL, Template
from fpvit.matching.features import READS, flaw_of_vector
from fpvit.matching.matcher import EMBEDDING, MINUTIAE
from fpvit.prints.canvas import Canvas
from fpvit.prints.minutiae import Minutiae
from fpvit.prints.minutiae_files import read_alone
from fpvit.prints.scans import PPI

Product = TypeVar("Product")
# A core embeds about this many prints while an accelerator is opened and compiles the network.
_PRINTS_ON_CORES = 5_000

_log = logging.getLogger(__name__)


def open_model(path: StrPath | None) -> BaseModel:
    """Opens a model as `load_model` does, but without JAX if this machine's CPU can run it so."""
    return open_bundle(Bundle(model_files.bundle_folder(path)))


def open_bundle(bundle: Bundle) -> BaseModel:
    """Does the same for the files of a bundle."""
    if bundle.is_downloaded:
        _require_as_stated(bundle)
    return model_files.decode_host_model(bundle) or _with_flax(bundle)


def _with_flax(bundle: Bundle) -> BaseModel:
    from fpvit.inference.model import decode_model

    accelerator_count()  # This leaves JAX on the CPU if another program holds the accelerator.
    return decode_model(bundle)


def _require_as_stated(bundle: Bundle) -> None:
    """Checks a stranger's bundle once with Flax. A host model trusts its shapes and identity."""
    from fpvit.inference.hub import mark_of_check

    stated = bundle.description.get("identity")
    mark = mark_of_check(hashlib.sha256(bundle.files[model_files.DOCUMENT]).hexdigest())
    if not mark.exists():
        if stated not in (None, _with_flax(bundle).identity.digest):
            raise InputError(f"{bundle.place} states the identity of another model.")
        with contextlib.suppress(OSError):  # The cache may be read-only.
            mark.touch()


def _embed_each(model: BaseModel, canvases: Iterable[Canvas | None]) -> Iterator[np.ndarray | None]:
    """Embeds canvases. A host model leaves the rest of a long call to an accelerator, if any."""
    if not isinstance(model, HostModel):
        return model.embed_each(canvases)
    return cores_then_devices(
        canvases,
        _PRINTS_ON_CORES,
        model.embed_each,
        lambda rest: _with_flax(model.bundle).embed_each(rest),
    )


def extract(
    model: BaseModel,
    sources: Iterable[Source],
    scoring: str = EMBEDDING,
    workers: int | None = None,
    label: str | None = "embed",
    bare: bool = False,
) -> Iterator[Outcome[Template]]:
    """Makes a template of each print. It reads about one batch ahead of its caller.

    Args:
        model: The model whose canvas settings and network are used.
        sources: The prints. One that is a template already passes through, if this model made it.
        scoring: How the templates will be scored. With `MINUTIAE`, the network is not run.
        workers: The number of processes that make canvases. None chooses by cores and prints.
        label: The title of the progress bar, or None for no bar.
        bare: Whether only the embeddings will be kept. A print then fails if a decision would need
            the rest of its template, unless its source allows unusable prints.

    Returns:
        One outcome for each source, in order. It holds the template, or the reason for a failure.
    """

    def templates(sources: Iterable[Source]) -> Iterator[Outcome[Template]]:
        for kind, run in itertools.groupby(_warned(model, sources, scoring), lambda one: one.kind):
            if kind == IMAGE:
                yield from _from_images(model, run, scoring, workers)
            else:
                yield from (_passed(model, source, scoring) for source in run)

    if bare:
        outcomes = refusing_flawed(
            templates, sources, lambda one: flaw_of_vector(one.local, model.canvas)
        )
    else:
        outcomes = templates(sources)
    count = len(sources) if isinstance(sources, Sized) else None
    return outcomes if label is None else iter(progress(label, count, "print", outcomes))


def _from_images(
    model: BaseModel, sources: Iterable[Source], scoring: str, workers: int | None
) -> Iterator[Outcome[Template]]:
    is_packaged = isinstance(model, HostModel) and model.identity.name
    if is_packaged and scoring != MINUTIAE and not is_equipped():
        made = process_all(_CanvasAndVector(model), sources, model.canvas, workers)
        return (
            _with_template(model, one.map(lambda both: both[0]), one.product and one.product[1])
            for one in made
        )
    # Drawing the image and the map takes a tenth of the time, and not every network reads them.
    pictures = scoring != MINUTIAE and not set(model.network.reads) <= set(READS)
    canvases = make_canvases(sources, model.canvas, workers, pictures, mark_faint=True)
    return extract_from_canvases(model, canvases, scoring)


@dataclass(frozen=True)
class _CanvasAndVector:
    """Lets each worker run a packaged model too, so that the main process holds nobody back."""

    model: BaseModel

    def __call__(self, print_: Print, minutiae: Minutiae) -> tuple[Canvas, Any]:
        canvas = usable_canvas(print_, minutiae, self.model.canvas, pictures=False, mark_faint=True)
        return canvas, next(self.model.embed_each([canvas]))

    def __reduce__(self) -> tuple[Any, ...]:
        return _of_packaged, (self.model.identity.name,)  # The weights are too large to send.


@functools.cache
def _of_packaged(name: str) -> _CanvasAndVector:
    return _CanvasAndVector(open_model(model_files.PACKAGED[name].folder))


def extract_from_canvases(
    model: BaseModel, canvases: Iterable[Outcome[Canvas]], scoring: str = EMBEDDING
) -> Iterator[Outcome[Template]]:
    """Makes a template of each canvas. A failure passes through and keeps its place."""
    if scoring == MINUTIAE:
        return (_with_template(model, canvas, None) for canvas in canvases)
    waiting, ahead = itertools.tee(canvases)
    embeddings = _embed_each(model, (canvas.product for canvas in ahead))
    return (_with_template(model, *pair) for pair in zip(waiting, embeddings, strict=True))


def read_template(source: Source) -> Template:
    """Decodes a source that is a template or a minutiae file, and so needs no model."""
    if isinstance(source.template, Template):
        return replace(source.template, name=source.name)
    if source.kind == TEMPLATE:
        return Template.from_bytes(source.file, name=source.name)
    minutiae = read_alone(
        source.to_bytes(), str(source), source.minutiae_format, source.ppi, source.part or None
    )
    if len(minutiae) < FEWEST_MINUTIAE:
        raise InputError(
            f"{source} has {len(minutiae)} minutiae, and {FEWEST_MINUTIAE} are needed."
        )
    return Template(source.name, NO_MODEL, None, Canvas(minutiae=minutiae.to_array()))


def outcome_of_reading(source: Source) -> Outcome[Template]:
    """Does what `read_template` does. An error becomes the outcome's failure."""
    try:
        found = read_template(source)
    except (InputError, OSError) as error:
        return Outcome(source.name, failure=str(error), path=source.path)
    return Outcome(
        source.name,
        found,
        quality=found.quality,
        path=source.path,
        minutiae_from=found.minutiae_from,
    )


def first_template(sources: Iterable[Source]) -> Template | None:
    """Returns the first of the sources that is a readable fpvit template."""
    read = (outcome_of_reading(source).product for source in sources if source.kind == TEMPLATE)
    return next(filter(None, read), None)


def require_embedding(source: Source) -> None:
    """Refuses a minutiae file where an embedding is needed."""
    if source.kind == MINUTIAE_FILE:
        raise InputError(
            f"{source} holds minutiae and no image, so it has no embedding. Only compare, verify "
            "and score take such a file. To use it with its image, give --minutiae."
        )


def refusing_flawed(
    make: Callable[[Iterable[Source]], Iterable[Outcome[Product]]],
    sources: Iterable[Source],
    flaw_of: Callable[[Product], str | None],
) -> Iterator[Outcome[Product]]:
    """Applies `make`, and turns a flaw into a failure, or into a notice if its source allows it."""
    allowed: deque[bool] = deque()

    def noted() -> Iterator[Source]:
        for source in sources:
            allowed.append(source.allow_unusable)
            yield source

    for outcome in make(noted()):
        is_allowed = allowed.popleft()
        if outcome.product is None or (flaw := flaw_of(outcome.product)) is None:
            yield outcome
        elif is_allowed:
            yield replace(outcome, notices=(*outcome.notices, flaw))
        else:
            yield replace(outcome, product=None, failure=f"{flaw} {OVERRIDE}")


def warm_up(model: BaseModel) -> Template:
    """Makes the template of a synthetic print, which loads and compiles all that real ones need."""
    from fpvit.data.synthesis.generator import Generator

    image = Generator(1).prints(0, 1)[0].image
    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG")
    source = Source("warm-up", "", PPI, content=file.getvalue())
    (outcome,) = extract_from_canvases(model, make_canvases([source], model.canvas, workers=1))
    if outcome.product is None:
        raise InputError(f"The model cannot use a synthetic print: {outcome.failure}")
    return outcome.product


def warn_of_other_minutiae(model: BaseModel, origins: Iterable[str], scoring: str) -> None:
    """Warns if the network learnt from another minutiae extractor than these prints come from."""
    trained, given = model.training.get("minutiae_from", []), sorted(origins)
    matters = trained and model.network.uses_minutiae and scoring != MINUTIAE
    if matters and not set(given) <= set(trained):
        _log.warning(
            "The model was trained on other minutiae (%s) than these (%s).",
            ", ".join(trained),
            ", ".join(given),
        )


def _warned(model: BaseModel, sources: Iterable[Source], scoring: str) -> Iterator[Source]:
    origins = set()
    for source in sources:
        if source.kind == IMAGE and source.minutiae_from not in origins:
            origins.add(source.minutiae_from)
            warn_of_other_minutiae(model, [source.minutiae_from], scoring)
        yield source


def _passed(model: BaseModel, source: Source, scoring: str) -> Outcome[Template]:
    if scoring != MINUTIAE:
        require_embedding(source)
    outcome = outcome_of_reading(source)
    if outcome.product and outcome.product.model != NO_MODEL:
        require_one_model(model.identity, outcome.product.model)
    return outcome


def _with_template(
    model: BaseModel, canvas: Outcome[Canvas], embedding: np.ndarray | None
) -> Outcome[Template]:
    return canvas.map(
        lambda parts: Template(
            canvas.name,
            model.identity,
            embedding,
            local=parts.only(READS),
            minutiae_from=canvas.minutiae_from,
            quality=canvas.quality,
            notices=canvas.notices,
            cosine_share=model.calibration.cosine_share,
            recalibrated=model_files.is_recalibrated(model.identity, model.calibration),
        )
    )
