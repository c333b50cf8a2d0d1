"""Compares or scores prints in a single call. Only an image makes that call load a model.

Templates and minutiae files are therefore matched without JAX.
"""

import logging
import os
from typing import TYPE_CHECKING, Unpack, cast

from fpvit.errors import InputError
from fpvit.files.storage import StrPath
from fpvit.inference.deciding import (
    MatchOptions,
    decide,
    score_all,
    scoring_for,
    sources_to_score,
)
from fpvit.inference.given import Given, OneGiven, Ready, first_template, given_pair
from fpvit.inference.results import Comparison, Scores
from fpvit.inference.scoring import best_scoring, scoring_of
from fpvit.inference.template import NO_MODEL, Template
from fpvit.inference.template_set import require_one_model
from fpvit.inference.thresholds import check_far
from fpvit.inputs.keywords import takes_options
from fpvit.models.calibration import Calibration
from fpvit.models.names import PACKAGED, VARIABLE, name_of_digest
from fpvit.models.stored_calibration import digest_and_calibration, is_recalibrated

if TYPE_CHECKING:
    from fpvit.inference.embedder import Embedder

_log = logging.getLogger(__name__)


@takes_options
def compare(
    first: OneGiven,
    second: OneGiven,
    model: StrPath | None = None,
    *,
    far: float | None = None,
    **options: Unpack[MatchOptions],
) -> Comparison:
    """Decides whether two prints show the same finger.

    Args:
        first: An image, a template or a minutiae file. It may be a path, bytes, an open file, a
            Pillow image, an array, a `Fingerprint` or a `Template`.
        second: The print to compare it with.
        model: A model, as for `load`. If a template is given, the default is its packaged model.
        far: The share of impostor pairs that may match. The default is 0.001.

    Returns:
        The score, the threshold and the decision. The result is true only for a match.
    """
    check_far(far)
    sources = given_pair(first, second, options)
    scoring_of(options)  # This refuses keywords that contradict each other.
    # A template that has other thresholds than the packaged ones decides for both prints.
    templates = filter(None, (first_template([source]) for source in sources))
    template = max(templates, key=lambda one: one.recalibrated, default=None)
    if not all(isinstance(source, Ready) for source in sources):
        embedder = _embedder(model, template, None)
        calibration = _calibration(model, template) if template else embedder._model.calibration
        return embedder._compare(sources, options, calibration, far)
    one, other = (source.read() for source in cast(list[Ready], sources))
    if NO_MODEL not in (one.model, other.model):
        require_one_model(one.model, other.model)
    calibration = _calibration(model, template)
    scoring = scoring_for(sources, options, best_scoring(calibration))
    return decide([one], [other], scoring, calibration, far)


@takes_options
def score(
    prints: Given,
    model: StrPath | None = None,
    *,
    workers: int | None = None,
    **options: Unpack[MatchOptions],
) -> Scores:
    """Scores every pair of prints.

    Args:
        prints: A folder of images, templates or minutiae files, or any iterable of prints and
            folders.
        model: A model, as for `load`. If a template is given, the default is its packaged model.
        workers: The number of processes, as for `load`.

    Returns:
        The matrix of scores with the names of its rows, and the prints that failed.
    """
    sources, seen = sources_to_score(prints, options)
    scoring, template = scoring_for(seen, options), first_template(seen)
    if seen is not sources or not all(isinstance(source, Ready) for source in seen):
        return _embedder(model, template, workers)._score(sources, scoring)
    outcomes = (source.outcome() for source in cast(list[Ready], seen))
    identity = template.model if template else NO_MODEL
    return score_all(outcomes, identity, scoring, _calibration(model, template))


def model_for(model: StrPath | None, template: Template | None) -> StrPath | None:
    """Returns the model that the user gave, or else the one that made a template, if it is known.

    FPVIT_MODEL counts if it holds the template's model. A calibrated copy can be found in no other
    way, so its templates get the packaged model, which has the same weights.
    """
    if model or template is None:
        return model
    variable = os.environ.get(VARIABLE)
    if variable and digest_and_calibration(variable)[0] == template.model.digest:
        return variable
    return PACKAGED[template.model.name].folder if template.model.name else None


def needs_own_model(template: Template) -> str:
    """Says why the packaged thresholds are not used for a template of a calibrated copy."""
    return (
        f"The template '{template.name}' was made by a calibrated copy of {template.model}, which "
        "has its own thresholds. Give that copy with --model."
    )


def _embedder(model: StrPath | None, template: Template | None, workers: int | None) -> "Embedder":
    from fpvit.inference.embedder import load

    return load(model_for(model, template), workers=workers)


def _calibration(model: StrPath | None, template: Template | None) -> Calibration:
    """Returns the calibration of a template's model. A template never sets its own threshold."""
    if template is None:
        return Calibration()
    if chosen := model_for(model, template):
        digest, calibration = digest_and_calibration(chosen)
        if digest != template.model.digest:
            raise InputError(
                f"The template '{template.name}' was made by the model {template.model}, and the "
                f"model in use is {name_of_digest(digest) or digest[:12]}. Give its own model with "
                "--model."
            )
        if model or not template.recalibrated or is_recalibrated(template.model, calibration):
            return calibration
        _log.warning("%s", needs_own_model(template))
    share = template.cosine_share
    return Calibration() if share is None else Calibration(cosine_share=share)
