"""Trains every combination of some config values, one run after another on the same devices."""

import contextlib
import csv
import gc
import itertools
import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fpvit.base import hosts, storage
from fpvit.base.errors import InputError
from fpvit.base.terminal import aligned
from fpvit.inference.checkpoints import steps_done
from fpvit.inference.runs import DIVERGED, SWEEP, is_finished, sweep_states
from fpvit.training.config import config_identity, flatten
from fpvit.training.job import Job
from fpvit.training.pace import traced_step

# A sweep is given as the texts of its flags, or as the values of each key or tuple of keys.
Values = Sequence[str] | Mapping[Any, Sequence[Any]]

_MOST_RUNS = 1000
_LONGEST_NAME = 200  # File systems allow 255 bytes.

_log = logging.getLogger(__name__)


class Diverged(InputError):
    """The loss or the weights are not finite."""


class Sweep:
    """A sweep holds the runs of one --workdir. All hosts must make the same sweep.

    It makes each job anew when it is needed, since a job keeps its compiled step in memory.
    """

    def __init__(self, folder: Path, values: Values, job_of: Callable[[str], Job]) -> None:
        """Takes a function that makes the job of a run from its name."""
        self._folder, self._job_of = folder, job_of
        self._values = _combinations(values)
        self._settings = {"keys": " ".join(sorted(next(iter(self._values.values()))))}
        hosts.require_alike({"--sweep": list(self._values)})
        hosts.on_writer(self._require_own_folder)

    def rehearse(self, check: Callable[[Job], None]) -> None:
        """Makes the dry run of each run."""
        for name in self._values:
            print(aligned([("run", name)]))
            with naming(name):
                (job := self._job_of(name)).warn()
                check(job)
            print()

    def run(self, train: Callable[[Job], None]) -> None:
        """Checks all the runs, and then trains each that is neither finished nor has diverged."""
        traced: list[dict[str, Any]] = []
        waiting = [name for name in self._values if self._is_waiting(name, traced)]
        with contextlib.ExitStack() as stack:
            hosts.on_writer(lambda: stack.enter_context(storage.exclusive(self._folder)))
            hosts.on_writer(lambda: self._note(dict.fromkeys(waiting)))
            if len(waiting) > 1:  # This keeps the copy of a bucket's shards from run to run.
                stack.enter_context(self._job_of(waiting[0]).staged())
            for number, name in enumerate(self._values, start=1):
                if name in waiting:
                    _log.info("Run %d of %d: %s", number, len(self._values), name)
                    self._train(name, train)
                    gc.collect()  # The next run needs the devices' memory.
        states = hosts.on_writer(lambda: sweep_states(self._folder))
        diverged = [name for name in self._values if states[name] == DIVERGED]
        if len(diverged) == len(self._values):
            raise Diverged("Every run of the sweep diverged. Try lower learning rates.")
        if diverged:
            _log.warning("%d of %d runs diverged.", len(diverged), len(self._values))

    def _is_waiting(self, name: str, traced: list[dict[str, Any]]) -> bool:
        """Refuses what a run would refuse, and tells whether it has steps to take.

        `traced` holds the configs whose steps are known to build. A seed cannot change that.
        """
        with naming(name):
            job = self._job_of(name)
            hosts.on_writer(job.require_same_run)
            if hosts.on_writer(lambda: self._is_over(name, job)):
                return False
            job.warn()
            if (values := flatten(job.config) | {"seed": 0}) not in traced:
                _log.info("Checking %s", name)
                traced_step(job.trainer, job.batches(job.data).slots)
                if not hosts.on_writer(lambda: steps_done(job.workdir)):
                    job.initial_weights()
                traced.append(values)
        return True

    def _is_over(self, name: str, job: Job) -> bool:
        if failure := self._recorded().get(name, {}).get(DIVERGED):
            return failure["config_identity"] == config_identity(job.config)
        # A finished run that has lost its checkpoints cannot have been made longer.
        return steps_done(job.workdir) in (0, job.plan.total_steps) and is_finished(job.workdir)

    def _train(self, name: str, train: Callable[[Job], None]) -> None:
        with naming(name):
            job = self._job_of(name)
            try:
                train(job)
            except Diverged as error:
                message = f"{str(error).partition('. ')[0]}."
                _log.warning("%s The sweep goes on without %s.", message, name)
                failure = {"message": message, "config_identity": config_identity(job.config)}
                hosts.on_writer(lambda: self._note({name: failure}))

    def _require_own_folder(self) -> None:
        """Refuses other files, or a sweep of other keys. Each run checks its own folder."""
        # Hosts that make sure that they share a run's folder leave it behind, before any record.
        items = self._folder.iterdir() if self._folder.is_dir() else ()
        if any("=" not in item.name and not item.name.startswith(".") for item in items):
            SWEEP.require_same(self._folder, self._settings)

    def _recorded(self) -> dict[str, dict[str, Any]]:
        return SWEEP.read(self._folder)["runs"] if SWEEP.is_in(self._folder) else {}

    def _note(self, failures: Mapping[str, dict[str, str] | None]) -> None:
        """Records how some runs diverged, or that they have not. Those of earlier sweeps stay."""
        self._require_own_folder()
        runs = self._recorded()
        for name, values in self._values.items():
            runs.setdefault(name, {"values": values, DIVERGED: None})
        for name, failure in failures.items():
            runs[name][DIVERGED] = failure
        SWEEP.write(self._folder, self._settings | {"runs": runs})


def runs_of(sweep: Values, overrides: Mapping[str, Any] | None) -> dict[str, dict[str, Any]]:
    """Returns all the overrides of each run by its name. Without a sweep, the one name is empty."""
    overrides, runs = dict(overrides or {}), _combinations(sweep)
    for key in overrides.keys() & next(iter(runs.values())).keys():
        raise InputError(f"{key} is both swept and set by --config.{key}. Leave one of them out.")
    return {name: overrides | values for name, values in runs.items()}


@contextlib.contextmanager
def naming(run: str) -> Iterator[None]:
    """Puts the name of a sweep's run before the message of a mistake."""
    try:
        yield
    except InputError as error:
        if not run:
            raise
        raise InputError(f"In the run {run}: {error}") from error


def _combinations(sweep: Values) -> dict[str, dict[str, str]]:
    """Returns the swept values of each run by the name of its folder. The last key runs fastest."""
    if isinstance(sweep, Mapping):
        axes = [_axis(keys, values) for keys, values in sweep.items()]
    else:
        axes = [_parsed(text) for text in ([sweep] if isinstance(sweep, str) else sweep)]
    for key, count in Counter(key for keys, _ in axes for key in keys).items():
        if count > 1:
            raise InputError(f"{key} is swept twice. Give all its values in one --sweep.")
    if (count := math.prod(len(rows) for _, rows in axes)) > _MOST_RUNS:
        raise InputError(f"The sweep has {count:,} runs, and the limit is {_MOST_RUNS:,}.")
    keys, runs, taken = [key for own, _ in axes for key in own], {}, set()
    for rows in itertools.product(*(rows for _, rows in axes)):
        values = dict(zip(keys, itertools.chain(*rows), strict=True))
        if (name := _folder_name(values)).lower() in taken:
            raise InputError(f"Two runs of the sweep would be {name}. Give each value once.")
        runs[name] = values
        taken.add(name.lower())
    return runs


def _parsed(text: str) -> tuple[list[str], list[list[str]]]:
    """Reads KEY=A,B or KEY,KEY=A:A,B:B. A value that holds a comma stands in double quotes."""
    if not isinstance(text, str) or "=" not in text or not text.isprintable():
        raise InputError(f"--sweep takes KEY=A,B, as in model.width=64,128, and not {text!r}.")
    names, _, listed = text.partition("=")
    keys, values = names.split(","), next(csv.reader([listed], skipinitialspace=True))
    return _axis(tuple(keys), [value.split(":") if len(keys) > 1 else [value] for value in values])


def _axis(keys: str | tuple[str, ...], values: Sequence[Any]) -> tuple[list[str], list[list[str]]]:
    """Returns the keys that change together, and their values as text, with a row for each run."""
    if not isinstance(keys, str | tuple) or not isinstance(values, list | tuple | range):
        raise InputError(f"A sweep needs a key and a list of values, not {keys!r} and {values!r}.")
    if isinstance(keys, str):
        keys, values = (keys,), [[value] for value in values]
    names = [str(key).strip() for key in keys]
    rows = [list(map(_as_text, row)) if isinstance(row, list | tuple) else [] for row in values]
    if not rows or any(len(row) != len(names) or not all(row) for row in rows):
        form = ",".join(":".join(letter * len(names)) for letter in "AB")
        raise InputError(f"A value is missing or too many. Write --sweep {','.join(names)}={form}")
    return names, rows


def _as_text(value: Any) -> str:
    """Writes a value in one way, so that 1e-3 and 0.001 name the same run."""
    text = str(value).strip()
    if text.lower() in ("true", "false"):
        return text.lower()
    if not re.fullmatch(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?", text):
        return text
    return repr(float(text)).removesuffix(".0")


def _folder_name(values: Mapping[str, str]) -> str:
    """Names a run by its values, whatever the order of the flags. The seed comes last."""
    keys = sorted(values, key=lambda key: (key == "seed", key))
    pairs = ([re.sub(r"[^\w.+-]", "_", t, flags=re.ASCII) for t in (k, values[k])] for k in keys)
    if len(name := ",".join(map("=".join, pairs))) > _LONGEST_NAME:
        raise InputError(f"{name} is too long for the name of a folder. Sweep fewer keys.")
    return name
