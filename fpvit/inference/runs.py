"""Keeps the record by which a job resumes in its folder, and reads the folder of a training run.

A run's folder holds its record, its log, its checkpoints and its model. `fpvit.training` writes
them, and checkpoints.py reads the checkpoints.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fpvit.base.checksums import damaged, is_intact, naming_damage, without_checksum
from fpvit.base.errors import InputError
from fpvit.base.storage import decode_document, exclusive, require_empty, write_document
from fpvit.base.terminal import aligned, columns, printable
from fpvit.data.labels import FOLDS, Fold, hold_out, read_folds
from fpvit.data.records import Label
from fpvit.inference.model_files import bundle_folder, holds_model, read_description, updated_record

CHECKPOINTS, METRICS = "checkpoints", "metrics.jsonl"
# A log and a model have the EER of the held-out fingers under this key, and that of each
# --validate set under this key, a slash and the set's name.
EER = "validation_eer"
FINISHED, UNFINISHED, DIVERGED = "finished", "unfinished", "diverged"


@dataclass(frozen=True)
class JobRecord:
    """Describes the JSON document in which one kind of job records what it was begun with.

    A job skips its finished stages when it resumes, so it must refuse any other settings.
    """

    file: str
    kind: str
    version: int
    needs: tuple[str, ...]  # Every such document has these keys.
    job: str  # A message calls the job by these words.
    remedy: str = "choose a new --workdir"
    # These are the values, by dotted key, of settings that earlier releases did not record.
    unstated: Mapping[str, Any] = field(default_factory=dict)
    # A message has these words for a change to a setting that is too long to quote.
    unquoted: Mapping[str, str] = field(default_factory=dict)

    def is_in(self, folder: Path) -> bool:
        """Tells whether `folder` belongs to a job of this kind."""
        return (folder / self.file).is_file()

    def read(self, folder: Path) -> dict[str, Any]:
        """Reads and verifies the document."""
        path = folder / self.file
        return decode_document(path.read_bytes(), path, self.kind, self.version, self.needs)

    def write(self, folder: Path, content: dict[str, Any]) -> None:
        """Writes the document, which appears whole or not at all."""
        write_document(folder / self.file, self.kind, self.version, content)

    @contextlib.contextmanager
    def claim(self, folder: Path, settings: dict[str, Any]) -> Iterator[None]:
        """Locks `folder` for a job with these `settings`, which begins or resumes there."""
        self.require_same(folder, settings)  # A folder that is refused gets no lock file.
        with exclusive(folder):
            self.require_same(folder, settings)
            if not self.is_in(folder):
                self.write(folder, settings)
            yield

    def require_same(self, folder: Path, settings: dict[str, Any]) -> None:
        """Refuses a folder with other files, or with a job that recorded other `settings`."""
        if not self.is_in(folder):
            require_empty(folder, f"those of {self.job}")
            return
        before = {**self.unstated, **_by_dotted_key(self.read(folder))}
        changes = [
            self.unquoted.get(key) or f"{key}={before[key]} (now {value})"
            for key, value in _by_dotted_key(settings).items()
            if before.get(key, value) != value
        ]
        self.refuse(folder, changes)

    def refuse(self, folder: object, changes: Sequence[str]) -> None:
        """Raises an error that names the `changes`, if there are any."""
        if changes:
            raise InputError(
                f"{folder} holds {self.job} with {', '.join(changes)}. Restore that to resume, "
                f"or {self.remedy.format(folder=folder)}."
            )


RUN = JobRecord(
    file="run.json",
    kind="fpvit run",
    version=1,
    needs=("config", "data", "before"),
    job="a run",
    remedy="choose a new --workdir; --init-from {folder} carries the weights over",
)
SWEEP = JobRecord(
    file="sweep.json",
    kind="fpvit sweep",
    version=1,
    needs=("keys", "runs"),
    job="a sweep",
)
RECIPE = JobRecord(
    file="recipe.json",
    kind="fpvit recipe",
    version=1,
    needs=("synthetic",),
    job="a recipe",
    unstated={"front_end": 1, "network": "minutiae_transformer"}
    | {f"synthetic.{key}": False for key in ("varied", "look_alikes", "places")},
)
FRONT_END_RECIPE = JobRecord(
    file="front_end.json",
    kind="fpvit front end recipe",
    version=1,
    needs=("recipe", "real"),
    job="a front end's training",
    unquoted={"real": "other --real prints"},
)
ADAPTATION = JobRecord(
    file="adaptation.json",
    kind="fpvit adaptation",
    version=2,
    needs=("inputs",),
    job="an adaptation",
    remedy="choose another --out, or delete that folder",
    unquoted={"inputs.model": "another model", "inputs.data": "other prints"},
)
REPRODUCTION = JobRecord(
    file="reproduction.json",
    kind="fpvit reproduction",
    version=1,
    needs=("synthetic",),
    job="a reproduction",
)


def _by_dotted_key(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            values |= _by_dotted_key(value, f"{prefix}{key}.")
        else:
            values[prefix + key] = value
    return values


def holds_run(path: Path) -> bool:
    """Tells whether `path` is the workdir of a training run."""
    return RUN.is_in(path)


def read_run(workdir: Path) -> dict[str, Any]:
    """Reads the record of a run: its config, its data, its fold and what it started from."""
    return decode_run((workdir / RUN.file).read_bytes(), workdir / RUN.file)


def decode_run(content: bytes, place: Any) -> dict[str, Any]:
    """Reads such a record from its bytes. Messages name `place`."""
    run = decode_document(content, place, RUN.kind, RUN.version, RUN.needs)
    with naming_damage(place):
        data = {key: run["data"][key] for key in ("path", "identity")}
        # Before it had a seed of its own, the split followed the seed of training.
        run["config"]["validation"].setdefault("seed", run["config"]["seed"])
        return run | {"data": run["data"] | data, "init_from": updated_record(run.get("init_from"))}


def describe_run(workdir: Path) -> str:
    """Returns a few lines that name the run's data and its last logged figures."""
    run, logged = read_run(workdir), read_metrics(workdir)
    facts = [("run", f"{workdir}, on the shards {describe_data(run)}")]
    if logged:
        facts.append(("last logged", " ".join(f"{k}={v:.6g}" for k, v in logged[-1].items())))
    return aligned(facts)


def describe_data(run: dict[str, Any]) -> str:
    """Names the shards of a run, and the weights with which it mixes them."""
    data = run["data"]
    places = " and ".join(one["path"] for one in data.get("sets", [data]))
    mix = " ".join(f"{share:.9g}" for share in data.get("mix") or [])
    return f"{places}, with --mix {mix}" if mix else places


def fold_of(workdir: Path) -> Fold | None:
    """Returns the fold that the run was trained for, or None if it had no `--fold`."""
    fold = read_run(workdir).get("fold")
    with naming_damage(workdir / FOLDS):
        return None if fold is None else read_folds(workdir / FOLDS)[fold]


def held_out_of(workdir: Path, labels: Sequence[Label]) -> np.ndarray:
    """Returns the positions of the prints that a run validated on, among those of its shards."""
    if fold := fold_of(workdir):
        return fold.positions("validation", labels)
    validation = read_run(workdir)["config"]["validation"]
    return hold_out(labels, validation["share"], validation["max_fingers"], validation["seed"])[1]


def read_training(model: Path) -> dict[str, Any]:
    """Returns what a bundle or a run's model says of its training, without loading the weights."""
    return read_description(bundle_folder(model))["training"]


def is_finished(workdir: Path) -> bool:
    """Tells whether a run is done. It reads the model and the log, so checkpoints may be gone."""
    if not holds_model(workdir) or not (logged := read_metrics(workdir)):
        return False
    # The model may be from before the run was made longer. Older records state no length.
    length = read_run(workdir).get("total_steps") or read_training(workdir)["total_steps"]
    return logged[-1]["step"] == length


def validation_eers(figures: Mapping[str, Any]) -> dict[str, float]:
    """Returns the EER of each --validate set by name, from a log entry or a model's record."""
    start = f"{EER}/"
    return {key.removeprefix(start): eer for key, eer in figures.items() if key.startswith(start)}


def sweep_states(folder: Path) -> dict[str, str]:
    """Tells of each run of a sweep, by the name of its folder, how far it has come."""
    states = {}
    for name, run in SWEEP.read(folder)["runs"].items():
        if is_finished(folder / name):  # A run that diverged may since have been finished by hand.
            states[name] = FINISHED
        else:
            states[name] = DIVERGED if run.get(DIVERGED) else UNFINISHED
    return states


def describe_sweep(folder: Path) -> str:
    """Returns a table of a sweep's runs, with the step and the EERs of each finished model."""
    rows = []
    for name, state in sweep_states(folder).items():
        rows.append({"Run": name, "State": state})
        if state == FINISHED:
            training = read_training(folder / name)
            eers = {f"EER of {printable(n)}": eer for n, eer in validation_eers(training).items()}
            eers = {"EER": training[EER]} | eers
            rows[-1] |= {"Step of the model": f"{training['step']:,}"}
            rows[-1] |= {title: f"{eer:.2%}" for title, eer in eers.items() if eer is not None}
    header = list(dict.fromkeys(title for row in rows for title in row))
    return columns([header, *([row.get(title, "") for title in header] for row in rows)])


def read_metrics(workdir: Path, until: int | None = None) -> list[dict[str, float]]:
    """Returns one dict for each logged step, leaving out a last line that a kill cut short.

    With `until`, it reads no further than that step.
    """
    return list(map(without_checksum, logged_lines(workdir, until)))


def logged_lines(workdir: Path, until: int | None = None) -> Iterator[dict[str, Any]]:
    """Yields the verified lines of the log as they are stored, each with any checksum."""
    path = workdir / METRICS
    *lines, rest = path.read_bytes().split(b"\n") if path.exists() else [b""]
    # A power cut can leave NUL bytes in place of the last lines, which a resumed run does not need.
    if b"}" in rest.rstrip(b"\0")[:-1] or (b"\0" in rest and until is None):
        lines.append(rest + b"\0")
    for number, line in enumerate(lines, start=1):
        if (entry := _parsed(line)) is None:
            remedy = "Restore it from a copy, or delete that line, which the run can do without."
            raise damaged(path, f"line {number:,} is not as it was written", remedy)
        if until is None or entry["step"] <= until:
            yield entry
        if until is not None and entry["step"] >= until:
            return


def _parsed(line: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        if is_intact(entry := json.loads(line)) and "step" in entry:
            figures = without_checksum(entry).values()
            return entry if all(isinstance(value, int | float) for value in figures) else None
    return None
