"""Builds the explorer, which is one HTML page with its data, its scripts and Plotly inside.

Nothing can be computed once the page is written, and 2,000 prints make two million pairs. So the
page has exact counts of errors at a few thousand thresholds, and lists only the hardest pairs. Its
scripts are the files explorer_*.js in the folder pages.
"""

import base64
import functools
import hashlib
import importlib.resources
import io
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from PIL import Image
from skimage import measure

from fpvit.base.storage import StrPath, absolute, any_path
from fpvit.data_prep.layouts import ListingOptions, list_prints
from fpvit.evaluation.labelled import LabelledPrints
from fpvit.evaluation.measuring import ModelScores
from fpvit.evaluation.report import PAGES, corrected_finger, html, reason_of
from fpvit.evaluation.systems import Entry, Result, error_points
from fpvit.evaluation.trials import ListedTrials, Owners, every_pair
from fpvit.evaluation.verification import FARS, Roc
from fpvit.inference.explanations import agreeing_minutiae, attention_map, occlusion_saliency
from fpvit.inference.model_files import BaseModel
from fpvit.inference.scoring import as_cell
from fpvit.matching.features import READS, used_minutiae
from fpvit.networks.vit import ViT
from fpvit.prints.canvas import FIELD_CELL_PX, Canvas, CanvasSettings
from fpvit.prints.files import without_image_suffix

_SCRIPTS = ("data", "threshold", "errors", "pair", "map", "labels", "main")
# Of each model's genuine pairs and of its impostor pairs, so many of the hardest are listed, and so
# many of those come with the minutiae that agree. The listed pairs are shared among the models.
_LISTED, _WITH_PARTNERS = 60_000, 3000
_NEIGHBOURS = 6
_SCORE_BINS, _HEAT_CELLS = 70, 14
_MOST_BYTES, _USUAL_PRINTS = 29_000_000, 2000  # A page of more prints may be larger in proportion.
_PICTURE_PX, _QUALITIES = 448, (85, 65, 50, 35, 20)


@dataclass(frozen=True)
class Explored:
    """This class holds one model with what it made of the prints."""

    model: BaseModel
    scores: ModelScores
    result: Result


@dataclass(frozen=True, kw_only=True)
class Page:
    """This class holds what the page shows. The first model's canvas is that of the pair view."""

    origin: str  # This is what `origin_of` gave.
    prints: LabelledPrints
    options: ListingOptions
    systems: Mapping[str, Explored]
    suspects: Sequence[Entry]
    notes: Sequence[str]
    pictures: bool
    saliency: int
    seed: int
    workers: int | None

    @functools.cached_property
    def html(self) -> str:
        """The page. Making it takes about as long as embedding the prints did."""
        data, images = self._content()
        plotly = importlib.resources.files("plotly") / "package_data/plotly.min.js"
        scripts = [PAGES / f"explorer_{subject}.js" for subject in _SCRIPTS]
        fill = functools.partial(
            html,
            "explorer.html.jinja",
            data=data,
            origin=self.origin,
            plotly=plotly.read_text(encoding="utf-8"),
            script="\n".join(file.read_text(encoding="utf-8") for file in scripts),
        )
        # The pictures get the room that all else leaves, also in a notebook's frame.
        room = _MOST_BYTES * max(1, len(self.prints.names) / _USUAL_PRINTS)
        room -= len(framed(fill(pictures=[])).encode(errors="backslashreplace"))
        pictures: list[str] = []
        for image in images:
            pictures.append(_webp(image, room / (len(images) - len(pictures))))
            room -= len(pictures[-1])
        return fill(pictures=pictures)

    def _content(self) -> tuple[dict[str, Any], list[Image.Image]]:
        """Returns the data that explorer_data.js describes, and the pictures that it refers to."""
        names, owners = self.prints.names, Owners.of(self.prints.fingers)
        place_of = {name: place for place, name in enumerate(names)}
        every = every_pair(len(names))
        trials = [ListedTrials.of(owners, *every, s.scores.array) for s in self.systems.values()]
        neighbours = [_neighbours(one) for one in trials]
        doubts = [
            (place_of[one["name"]], place_of[one["like"] or one["mate"]]) for one in self.suspects
        ]
        near = [(a, b) for rows in neighbours for a, row in enumerate(rows) for b in row]
        asked = _pair_numbers([*doubts, *near], len(names))
        ranked = [part for one in trials for part in _hardest_first(one)]
        listed = functools.reduce(np.union1d, (r[: _LISTED // len(trials)] for r in ranked), asked)
        paired = functools.reduce(np.union1d, (r[:_WITH_PARTNERS] for r in ranked), asked)
        paired = np.intersect1d(paired, listed)

        # The prints of the worst errors come first, taken from each list of pairs in turn.
        turns = np.argsort(np.concatenate([np.arange(len(r)) for r in ranked]), kind="stable")
        worst = np.concatenate(ranked)[turns]
        ends = np.stack([every.first[worst], every.second[worst]], 1).ravel()
        drawings = _Drawings(self, list(dict.fromkeys(ends.tolist()))[: self.saliency])
        ends_of_paired = zip(
            every.first[paired].tolist(), every.second[paired].tolist(), strict=True
        )
        partners = drawings.partners(list(ends_of_paired))

        first = next(iter(self.systems.values()))
        fingers = sorted({*self.prints.fingers})
        data = {
            "title": self.prints.path.resolve().name,
            "notes": self.notes,
            "hasPictures": self.pictures,
            "qualityName": "Clarity" if self.prints.are_shards else "Quality",
            "fingers": [{"name": name, "cell": _finger_cell(name)} for name in fingers],
            "prints": [
                {
                    "name": name,
                    "cell": _name_cell(name),
                    "finger": int(owners.fingers[place]),
                    "sensor": sensor,
                    "quality": max(0, round(first.scores.quality[place])),
                    **drawings.of_prints[place],
                }
                for place, (name, sensor) in enumerate(zip(names, self.prints.sensors, strict=True))
            ],
            "size": first.model.canvas.size_px,
            "pairs": {
                "first": _packed(every.first[listed], "<u2"),
                "second": _packed(every.second[listed], "<u2"),
                "partners": dict(zip(listed.searchsorted(paired).tolist(), partners, strict=True)),
            },
            "models": [
                {
                    "name": name,
                    "eer": system.result.estimates["eer"].value,
                    "eerInterval": system.result.estimates["eer"].interval,
                    "failed": {place_of[n]: why for n, why in system.result.failed.items()},
                    "scores": _packed(own.scores[listed], "<f4"),
                    "neighbours": rows,
                    "map": _map_of(system.scores.sets[0].all_embeddings(), self.seed),
                    "heatName": "Attention" if _attends(system.model) else "Saliency",
                    "heat": drawings.heat[name],
                    **_rates(own.roc, system),
                }
                for (name, system), own, rows in zip(
                    self.systems.items(), trials, neighbours, strict=True
                )
            ],
            "suspects": [
                {
                    "print": place,
                    "other": other,
                    "kind": one["kind"],
                    "reason": reason_of(one),
                    "finger": _finger_cell(corrected_finger(one)),
                }
                for one, (place, other) in zip(self.suspects, doubts, strict=True)
            ],
            "earlierErrata": self._earlier_errata(),
        }
        return data, drawings.images

    def _earlier_errata(self) -> list[tuple[str, str]]:
        """Lists the corrections that --errata made, so that the page's file can replace it."""
        if not self.options.errata:
            return []
        before, after = (
            {one.label.name: one.label.finger for one in list_prints(self.prints.path, how).entries}
            for how in (replace(self.options, errata=None), self.options)
        )
        changed = [name for name, finger in before.items() if after.get(name) != finger]
        return [(_name_cell(name), _finger_cell(after.get(name))) for name in changed]


class _Drawings:
    """This class makes the canvases again, and keeps what the page draws of each.

    Attributes:
        of_prints: For each print, its outline, its minutiae and the number of its picture.
        heat: For each model and some prints, where it looks, with the canvas if that is its own.
        images: The pictures, if the page is to have any.
    """

    def __init__(self, page: Page, hardest: Sequence[int]) -> None:
        names, self.images = page.prints.names, list[Image.Image]()
        self.of_prints: list[dict[str, Any]] = [{} for _ in names]
        self.heat: dict[str, dict[int, Any]] = {name: {} for name in page.systems}
        self._local: dict[int, Canvas] = {}
        models = {name: system.model for name, system in page.systems.items()}
        self._settings = next(iter(models.values())).canvas
        for settings in dict.fromkeys(model.canvas for model in models.values()):
            is_main = settings == self._settings
            places = range(len(names)) if is_main else sorted(hardest)
            outcomes = page.prints.canvases([names[p] for p in places], settings, page.workers)
            for place, outcome in zip(places, outcomes, strict=True):
                if (canvas := outcome.product) is None:
                    if is_main and page.pictures:
                        self.of_prints[place] = self._kept(page.prints.picture_of(names[place]))
                    continue
                drawing = {"outline": _outline(canvas.mask), "size": settings.size_px}
                drawing |= self._kept(canvas.image if page.pictures else None)
                if is_main:
                    self._local[place] = canvas.only(READS)
                    self.of_prints[place] = drawing | {"minutiae": _minutiae(canvas, settings)}
                for name, model in models.items():
                    if model.canvas == settings and (_attends(model) or place in hardest):
                        own = {} if is_main else drawing
                        self.heat[name][place] = own | {"cells": _heat(model, canvas)}

    def partners(self, pairs: Sequence[tuple[int, int]]) -> list[str]:
        """Returns the minutiae that agree in each pair, as their numbers in the two prints."""
        both = [pair for pair in pairs if pair[0] in self._local and pair[1] in self._local]
        found = dict(zip(both, agreeing_minutiae(self._local, self._settings, both), strict=True))
        return [_packed(found.get(pair, []), "u1") for pair in pairs]

    def _kept(self, pixels: np.ndarray | None) -> dict[str, Any]:
        if pixels is None:
            return {}
        image = Image.fromarray(pixels)
        image.thumbnail((_PICTURE_PX, _PICTURE_PX))
        self.images.append(image)
        return {"picture": len(self.images) - 1}


def origin_of(data: StrPath) -> str:
    """Returns the digest by which a page is known as that of some prints, or of a run's."""
    return hashlib.sha256(os.fsencode(absolute(str(any_path(data))))).hexdigest()


def is_page_of(origin: str, path: Path) -> bool:
    """Tells whether a file is the page that has this origin, so that a new one may replace it."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f'<meta name="fpvit-explorer-1" content="{origin}">'.encode() in file.read(500)


def framed(page: str) -> str:
    """Puts a page into a frame, where it can neither disturb a notebook nor read from it."""
    source = page.replace("&", "&amp;").replace("'", "&#39;")
    return (
        '<iframe title="fpvit explorer" sandbox="allow-scripts allow-downloads" '
        f"style=\"width: 100%; height: 1000px; border: 0\" srcdoc='{source}'></iframe>"
    )


def _hardest_first(trials: ListedTrials) -> list[Int[np.ndarray, " pairs"]]:
    """Returns the numbers of the lowest genuine pairs, and those of the highest impostor pairs."""
    found = []
    for kind, sign in ((trials.genuine, 1), (~trials.genuine, -1)):
        numbers = np.flatnonzero(kind)
        if len(numbers) > _LISTED:
            numbers = numbers[np.argpartition(sign * trials.scores[numbers], _LISTED)[:_LISTED]]
        found.append(numbers[np.argsort(sign * trials.scores[numbers], kind="stable")])
    return found


def _pair_numbers(pairs: Sequence[tuple[int, int]], prints: int) -> Int[np.ndarray, " pairs"]:
    """Finds pairs in the order of `every_pair`."""
    first, second = np.sort(np.array(pairs, np.int64).reshape(-1, 2), axis=1).T
    return first * (2 * prints - first - 3) // 2 + second - 1


def _neighbours(trials: ListedTrials) -> list[list[int]]:
    """Lists the prints that score highest against each print."""
    matrix = np.full((len(trials.owners.fingers),) * 2, -np.inf, np.float32)
    matrix[trials.first, trials.second] = matrix[trials.second, trials.first] = trials.scores
    best = (np.argsort(-row, kind="stable")[:_NEIGHBOURS] for row in matrix)
    return [some[np.isfinite(row[some])].tolist() for row, some in zip(matrix, best, strict=True)]


def _rates(roc: Roc, system: Explored) -> dict[str, Any]:
    """Counts the errors at every threshold that the page offers, and the scores in bins."""
    scores = roc.thresholds[1:].astype(float)
    low, high = (scores[0], scores[-1]) if len(scores) else (0.0, 0.0)
    step = 10.0 ** math.floor(math.log10(max(high - low, 1e-3) / 400))
    grid = np.round(step * np.arange(math.floor(low / step), math.floor(high / step) + 2), 9)
    named = {f"FAR {100 * far:g}%": roc.threshold_at(far) for far in FARS}
    named["EER"] = np.append(roc.thresholds, grid[-1])[roc.crossing_bin() + 1]
    own = system.model.calibration.thresholds.get(system.result.scoring or "", {})
    named["Model's own"] = own.get("0.001")
    ends = grid[0], grid[-1]
    presets = {name: float(np.clip(at, *ends)) for name, at in named.items() if at is not None}
    levels = np.unique([*grid, *presets.values(), *error_points(roc)["threshold"][:-1]])
    below = 1 + np.searchsorted(scores, levels)
    bins = np.linspace(grid[0], grid[-1], _SCORE_BINS + 1)
    return {
        "step": step,
        "thresholds": _packed(levels, "<f8"),
        "falseAccepts": _packed(roc.impostor_pairs - np.cumsum(roc.impostor)[below - 1], "<u4"),
        "falseRejects": _packed(np.cumsum(roc.genuine)[below - 1], "<u4"),
        "impostorPairs": roc.impostor_pairs,
        "genuinePairs": roc.genuine_pairs,
        "presets": [(name, int(levels.searchsorted(level))) for name, level in presets.items()],
        "impostorBins": np.histogram(scores, bins, weights=roc.impostor[1:])[0].tolist(),
        "genuineBins": np.histogram(scores, bins, weights=roc.genuine[1:])[0].tolist(),
    }


def _map_of(embeddings: Float[np.ndarray, "prints width"], seed: int) -> str:
    """Places the prints on a plane by t-SNE. One that failed has no place."""
    from sklearn.manifold import TSNE  # It is slow to import.

    usable = ~np.isnan(embeddings[:, 0])
    places = np.full((len(embeddings), 2), np.nan)
    if (count := usable.sum()) > 1:
        perplexity = min(15, max(1, (count - 1) / 3))
        tsne = TSNE(perplexity=perplexity, metric="cosine", init="random", random_state=seed)
        places[usable] = tsne.fit_transform(embeddings[usable])
    return _packed(places, "<f4")


def _attends(model: BaseModel) -> bool:
    return isinstance(model.network, ViT)


def _heat(model: BaseModel, canvas: Canvas) -> str:
    """Returns a ViT's attention, or another network's saliency, on a coarse grid."""
    if _attends(model):
        heat = attention_map(model.network, canvas)
    else:
        heat = occlusion_saliency(model, canvas, coarse=True)
    image = Image.fromarray(heat.astype(np.float32))
    cells = np.asarray(image.resize((_HEAT_CELLS, _HEAT_CELLS), Image.Resampling.BOX))
    return _packed(np.rint(255 * cells / (cells.max() or 1)), "u1")


def _outline(mask: np.ndarray) -> str:
    """Traces a mask as an SVG path in canvas pixels."""
    paths = []
    for contour in measure.find_contours(np.pad(mask > 0, 1), 0.5):
        corners = FIELD_CELL_PX * (measure.approximate_polygon(contour, 0.7) - 0.5)
        paths.append(f"M{' '.join(f'{x:g} {y:g}' for y, x in corners[:-1])}Z")
    return "".join(path for path in paths if path != "MZ")


def _minutiae(canvas: Canvas, settings: CanvasSettings) -> str:
    """Packs x and y in tenths of a pixel, and degrees, for the minutiae that the matcher uses."""
    x, y, angle, _ = used_minutiae(canvas, settings).T
    return _packed(np.rint([10 * (x + 0.5), 10 * (y + 0.5), np.degrees(angle)]).T, "<i2")


def _webp(image: Image.Image, room: float) -> str:
    """Encodes a picture in base64, as well as `room` letters allow. At last it shrinks."""
    while True:
        for quality in _QUALITIES:
            file = io.BytesIO()
            image.save(file, "WEBP", quality=quality, method=1)
            if len(text := base64.b64encode(file.getvalue()).decode()) <= room or image.width < 64:
                return text
        image = image.resize((image.width * 3 // 4, max(1, image.height * 3 // 4)))


def _packed(values: Any, dtype: str) -> str:
    return base64.b64encode(np.asarray(values).astype(dtype).tobytes()).decode()


def _name_cell(name: str) -> str:
    """Spells a print's name for the errata, whose reader drops one image extension."""
    cell = as_cell(name)
    return cell if without_image_suffix(cell) == name else f"{cell}.png"


def _finger_cell(finger: str | None) -> str:
    """Spells a finger for the errata, in apostrophes if a spreadsheet or the reader would act."""
    if finger is None:
        return "exclude"
    is_plain = finger[0].isalnum() and finger == finger.strip() and finger.lower() != "exclude"
    return finger if is_plain else f"'{finger}'"
