"""Evaluates models and other matchers' scores, and writes metrics.json and the report."""

import copy
import dataclasses
import functools
import importlib.metadata
import platform
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Unpack

import jax
from flax import traverse_util
from ml_collections import ConfigDict

from fpvit import __version__
from fpvit.base import hosts, storage
from fpvit.base.checksums import OF_FILES, sha256_of
from fpvit.base.errors import InputError
from fpvit.base.storage import MayReplace, StrPath, any_path, as_paths
from fpvit.configs.base import built_in_defaults
from fpvit.data.dataset import holds_shards
from fpvit.data_prep.layouts import ListingOptions
from fpvit.evaluation.fusion import arrays_of, fit_on
from fpvit.evaluation.labelled import HeldOut, LabelledPrints, Selection, TestedPrints
from fpvit.evaluation.measuring import Evaluation, ModelScores, system_names
from fpvit.evaluation.protocols import ALL
from fpvit.evaluation.report import (
    METRICS,
    REPORT_FILES,
    SUSPECT_LIST,
    read_metrics,
    require_own_files,
    write_evaluation,
)
from fpvit.evaluation.score_files import PairScores, read_scores
from fpvit.evaluation.systems import score_file
from fpvit.front_ends.resolver import takes_options
from fpvit.inference.model import Model, description_of, load_model
from fpvit.inference.model_files import IN_WORKDIR, choose_models
from fpvit.inference.runs import fold_of, holds_run, read_run
from fpvit.inference.scoring import require_same_model
from fpvit.matching import matcher

_LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "scipy", "pillow")
_SAME_FINGERS = "Weights must be fitted on other fingers than those that are tested."


@takes_options
def evaluate(
    data: StrPath | None = None,
    *,
    out: StrPath,
    models: StrPath | Iterable[StrPath] = (),
    scores: StrPath | Iterable[StrPath] = (),
    protocol: str = ALL,
    pairs: StrPath | None = None,
    gallery: StrPath | None = None,
    options: ListingOptions | None = None,
    save_matrix: bool = False,
    pictures: bool = True,
    seed: int = 0,
    test_of: StrPath | None = None,
    fuse: bool = False,
    fit: StrPath | None = None,
    fit_scores: StrPath | Iterable[StrPath] = (),
    workers: int | None = None,
    **scoring_options: Unpack[matcher.ScoringOptions],
) -> dict[str, Any]:
    """Measures models and other matchers on pairs of labelled prints, with 95% intervals.

    Args:
        data: Shards, a labelled folder or a manifest. Score files can be evaluated without it.
        out: The folder for metrics.json, report.html, and the tables, plots and curves.
        models: One or more models, each as for `fpvit.load`. If there is none, the default model
            is measured, unless only score files are asked for.
        scores: One or more CSV files of another matcher, with the columns probe, gallery and score.
        protocol: "all" compares every pair, and "fvc" those of the FVC competitions.
        pairs: A CSV file of the pairs to compare, with the columns probe and gallery.
        gallery: Other labelled prints. Each print of `data` is then a probe against them.
        options: What you know about the images in `data` and `gallery`.
        save_matrix: Whether to write all the scores of each model.
        pictures: Whether to show the prints whose labels are in doubt, in suspects.html.
        seed: The seed that chooses which prints are enrolled for the search figures.
        test_of: The workdir of a run with a fold. Only its test subjects are then evaluated.
        fuse: Whether to add the fusion of all the systems. Its weights are equal, unless they are
            fitted on `fit` or on the validation subjects of `test_of`.
        fit: Other labelled prints, on which the weights of the fusion are fitted.
        fit_scores: For each file in `scores`, the same matcher's scores on the prints in `fit`.
        workers: The number of processes that extract minutiae.

    Returns:
        The content of metrics.json.
    """
    out, chosen, score_paths = any_path(out), choose_models(models), as_paths(scores)
    scoring, options = matcher.scoring_of(scoring_options), options or ListingOptions()
    if not chosen and (scoring != matcher.EMBEDDING or not score_paths):
        chosen = choose_models(None)
    selection = Selection(protocol.lower(), _path(pairs), _path(gallery))
    fit_paths = as_paths(fit_scores)
    _check(data is not None, len(chosen), scoring, save_matrix, seed, test_of is not None)
    selection.check(data is not None, test_of is not None)
    _check_fusion(fuse, test_of is not None, len(chosen), score_paths, fit is not None, fit_paths)
    if options.errata and storage.is_same_file(
        str(any_path(options.errata)), str(out / SUSPECT_LIST)
    ):
        raise InputError(f"The report would replace {options.errata}. Give --errata a copy of it.")
    held = None if test_of is None else _held_out_by(any_path(test_of))
    names = system_names(chosen, score_paths)
    if scoring == matcher.MINUTIAE:
        names[chosen[0].path] = "local matcher"
    loaded = {path: load_model(path) for path, _ in chosen}
    tested = None if data is None else TestedPrints.read(any_path(data), options, selection, held)
    saves_matrix = save_matrix and selection.name == ALL
    saves_list = bool(selection.pairs) or (save_matrix and not saves_matrix)
    if tested and (scoring in matcher.WITH_LOCAL_MATCHER or fuse or saves_list):
        tested.require_room_for_scores()
    by_name = {names[p]: _checked(m, names[p], tested, scoring, held) for p, m in loaded.items()}
    fits = bool(fit or fit_paths)
    asked = [scoring, seed, fuse, save_matrix, fits, bool(held), [*names.values()]]
    hosts.require_alike({"the options": asked, "the pairs": tested and tested.compared.digest()})
    for model in by_name.values():
        require_same_model(model)
    size = 4 * len(tested.compared.names) ** 2 * len(loaded) if tested and saves_matrix else 0
    places = [side.path for side in tested.sides] if tested else score_paths
    is_same = functools.partial(_is_report_on, places, tested, score_paths)
    hosts.on_writer(lambda: require_own_files(out / METRICS, is_same, REPORT_FILES))
    hosts.on_writer(lambda: _make_room(out, size))

    def is_ours(_: Path) -> bool:
        return (out / METRICS).is_file() and is_same(out / METRICS)

    # Score files go first: a mistake in one should not wait for the models.
    files = [
        (tested.read_scores(path), tested.compared) if tested else selection.read_alone(path)
        for path in score_paths
    ]
    of_files = {names[file.path]: score_file(file, compared, seed) for file, compared in files}
    to_fuse, fusion = [], None
    if fuse and files:
        to_fuse = arrays_of([file for file, _ in files], files[0][1])
    if fuse and held and tested:
        fusion = fit_on(
            *_validation(tested, held, score_paths), by_name, scoring, workers, held.number
        )
    elif fit is not None or fit_paths:
        fusion = fit_on(*_others(tested, _path(fit), fit_paths, options), by_name, scoring, workers)

    evaluation = Evaluation(tested, seed)
    for index, (name, model) in enumerate(by_name.items()):
        assert tested
        found = ModelScores(model, tested, scoring, workers)
        evaluation.add_model(name, found)
        if fuse:
            to_fuse.insert(index, found.array)
        if saves_matrix:
            found.save_matrix(out / "matrices" / f"{name.lstrip('/')}.npy", is_ours)
        if saves_list:
            found.save_list(out / "scores" / f"{name.lstrip('/')}.csv", is_ours)
    if tested and saves_matrix and hosts.is_writer():
        _write_matrix_rows(out / "matrices", by_name, tested, is_ours)
    for name, scored in of_files.items():
        evaluation.add(name, scored)
    if fuse:
        evaluation.add_fusion(to_fuse, fusion)
    suspects = evaluation.suspects()

    def write() -> dict[str, Any]:
        flags: dict[str, object] = {"model": [label or path for path, label in chosen]}
        flags |= {"scores": score_paths} | vars(selection) | dict(scoring_options) | vars(options)
        flags |= {"seed": seed or None, "test_of": test_of, "fuse": fuse, "fit": fit}
        flags |= {"fit_scores": fit_paths, "save_matrix": save_matrix}
        flags |= {"no_pictures": not pictures, "out": out}
        origins = {names[path]: of_model(model, path) for path, model in loaded.items()}
        made_by = {
            "command": command_line(["evaluate", data], flags),
            "places": [str(path.resolve()) for path in places],
            "versions": versions(),
            "pairs_sha256": selection.pairs and sha256_of(selection.pairs),
            "systems": origins | {names[path]: of_score_file(path) for path in score_paths},
        }
        metrics, curves = evaluation.report(selection.name, made_by)
        picture_of = tested.picture_of if tested and pictures else None
        return write_evaluation(
            out, evaluation.results, metrics | suspects, curves, picture_of, is_same
        )

    return hosts.on_writer(write)


def _path(given: StrPath | None) -> Path | None:
    return None if given is None else any_path(given)


def _check(
    has_data: bool, models: int, scoring: str, save_matrix: bool, seed: int, has_fold: bool
) -> None:
    """Refuses the arguments that cannot go together."""
    if models and not has_data:
        raise InputError("Give DATA, the labelled prints; only --scores can do without them.")
    if scoring == matcher.MINUTIAE and models > 1:
        raise InputError("--minutiae-only uses no network, so give one --model at most.")
    if save_matrix and not models:
        raise InputError("--save-matrix saves the scores of a --model, and none is given.")
    if seed < 0:
        raise InputError("The seed must be at least 0.")
    if has_fold and not has_data:
        raise InputError("--test-of needs DATA, which tells the subjects.")


def _check_fusion(
    fuse: bool, has_fold: bool, models: int, files: list[Path], fits: bool, fit_files: list[Path]
) -> None:
    """Refuses combinations of --fuse, --fit and --fit-scores that cannot work."""
    if fuse and models + len(files) < 2:
        raise InputError("--fuse needs two or more of --model and --scores.")
    if not fits and not fit_files:
        return
    if not fuse or has_fold:
        raise InputError(
            "--fit and --fit-scores are for --fuse without --test-of, which fits on the "
            "validation subjects of its run."
        )
    if len(fit_files) != len(files) or (models and not fits):
        raise InputError("Give --fit for the models, and one --fit-scores for each --scores.")
    if {path.resolve() for path in fit_files} & {path.resolve() for path in files}:
        raise InputError(_SAME_FINGERS)


def _held_out_by(run: Path) -> HeldOut:
    if not holds_run(run) or (fold := fold_of(run)) is None:
        raise InputError(f"--test-of takes the workdir of a run with --fold, and {run} is none.")
    return HeldOut(run, read_run(run)["fold"], fold)


def _checked(
    model: Model, name: str, tested: TestedPrints | None, scoring: str, held: HeldOut | None
) -> Model:
    """Checks that a model can score the prints, and returns it with their canvas settings."""
    assert tested
    if scoring == matcher.CODES:
        matcher.require_codes(model.network.width)
    if held:
        harm = "it may have seen these subjects"
        tested.whole.warn_if_seen(model, f"The model {name}", harm, held.number)
    return tested.adopt_canvas(model, name, scoring)


def _validation(
    tested: TestedPrints, held: HeldOut, files: list[Path]
) -> tuple[LabelledPrints, list[PairScores]]:
    """Returns the validation prints of a fold, and what each score file says of them."""
    prints = copy.copy(tested.whole)
    prints.keep_subjects(held.fold.validation, held.run)
    return prints, [read_scores(path, tested.whole.names, prints.names) for path in files]


def _others(
    tested: TestedPrints | None, data: Path | None, files: list[Path], options: ListingOptions
) -> tuple[LabelledPrints | None, list[PairScores]]:
    """Reads what --fit and --fit-scores name, which must not be the tested prints."""
    prints = None
    if data is not None:
        prints = LabelledPrints(data, ListingOptions() if holds_shards(data) else options, True)
        if tested and prints.are_also(tested.sides[0]):
            raise InputError(_SAME_FINGERS)
    return prints, [read_scores(path, prints.names if prints else None) for path in files]


def _write_matrix_rows(
    folder: Path, models: Iterable[str], tested: TestedPrints, may_replace: MayReplace
) -> None:
    saved = (f"{name.lstrip('/')}.npy" for name in models)
    digests = {name: sha256_of(folder / name) for name in saved}
    rows = {"names": tested.compared.names, "fingers": tested.compared.fingers, OF_FILES: digests}
    storage.write_document(folder / "prints.json", "fpvit matrix rows", 1, rows, may_replace)


def _is_report_on(
    places: list[Path], tested: TestedPrints | None, score_paths: list[Path], file: Path
) -> bool:
    """Tells whether a metrics.json is of these prints, which may have moved or changed in place.

    If either report has no prints, they must have a score file in common.
    """
    old = read_metrics(file)
    made_by = old.get("provenance", {})
    if made_by.get("places") == [str(path.resolve()) for path in places]:
        return True
    sides = [side for side in (old["data"], old.get("gallery")) if side]
    if not (tested and sides):
        digests = {origin["sha256"] for origin in made_by.get("systems", {}).values()}
        return not digests.isdisjoint(map(sha256_of, score_paths))
    now = [side for side in tested.described().values() if side]
    if "identity" not in sides[0]:  # The oldest reports have only a name and counts.
        return len(now) == 1 and sides[0].items() <= now[0].items()
    return [side["identity"] for side in sides] == [side["identity"] for side in now]


def _make_room(out: Path, size: int) -> None:
    """Makes `out`, and checks that the local disk has room for `size` bytes of matrices."""
    out.mkdir(parents=True, exist_ok=True)
    storage.remove_unfinished(out / "matrices")
    disk = storage.local_folder_for(out)
    if size > (free := storage.free_bytes(disk)):
        raise InputError(
            f"--save-matrix needs {size / 1e9:,.1f} GB in {disk}; {free / 1e9:,.1f} GB is free."
        )


def command_line(
    words: list[object], flags: Mapping[str, object], overrides: Mapping[str, object] | None = None
) -> str:
    """Writes the command that repeats a call. A list gives its flag once for each value."""
    for name, given in flags.items():
        flag = f"--{name.replace('_', '-')}"
        for value in given if isinstance(given, list) else [given]:
            if value is True:
                words = [*words, flag]
            elif value is not None and value is not False:
                text = "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
                words = [*words, *([f"{flag}={text}"] if text.startswith("-") else [flag, text])]
    words = [*words, *(f"--config.{key}={value}" for key, value in (overrides or {}).items())]
    return shlex.join(["fpvit", *(str(word) for word in words if word is not None)])


def versions() -> dict[str, str]:
    """Returns the versions of fpvit, Python and the libraries that can change a score."""
    found = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    device = jax.local_devices()[0].device_kind
    return {"fpvit": __version__, "python": platform.python_version(), **found, "device": device}


def of_model(model: Model, path: Path) -> dict[str, Any]:
    """Describes a model by the hash of its weights and settings, and by its config's keys."""
    described = {"model": description_of(model)["architecture"]}
    # A run's `model` section also has the keys of all the other built-in networks.
    of_run = {key: one for key, one in _config_of_run(path).items() if not key.startswith("model.")}
    config = _flat(described) | of_run
    config |= _flat({"canvas": dataclasses.asdict(model.canvas)})
    config |= {key: model.training[key] for key in ("data", "step") if key in model.training}
    return {"model": model.identity.name, "sha256": model.identity.digest, "config": config}


def of_score_file(path: Path) -> dict[str, Any]:
    """Describes a score file by its hash."""
    return {"file": path.name, "sha256": sha256_of(path)}


def _config_of_run(path: Path) -> dict[str, Any]:
    """Returns the keys of the run that made a model, if the model lies in its workdir."""
    workdir = path.parent if path.name == IN_WORKDIR else path
    if not holds_run(workdir):
        return {}
    run = read_run(workdir)
    try:
        # An earlier version's run behaved as the defaults of the keys that it lacks.
        defaults = built_in_defaults(ConfigDict(run["config"]))
    except InputError:  # The run had a loss of the user's own, which evaluating does not need.
        defaults = {}
    more = {"fold": run.get("fold"), "init_from": run["init_from"], "mix": run["data"].get("mix")}
    return defaults | _flat(run["config"]) | more


def _flat(tree: dict[str, Any]) -> dict[str, Any]:
    """Gives each value a dotted key. The members of a fused model are numbered from 1."""
    flat = traverse_util.flatten_dict(tree, sep=".")
    for key in [key for key in flat if key.endswith(".members")]:
        flat |= _flat({f"{key}.{n}": member for n, member in enumerate(flat.pop(key), start=1)})
    return flat
