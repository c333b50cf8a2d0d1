"""Has Apache Beam write the shards. This process still plans the set and assembles it."""

import logging
from collections.abc import Sequence
from pathlib import Path

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, StandardOptions

from fpvit.data_prep.beam_options import pipeline_options, runner_kind
from fpvit.data_prep.beam_tasks import list_tasks, local_files, run_task, write_tasks
from fpvit.data_prep.shard_writer import Part, unwritten
from fpvit.errors import InputError
from fpvit.files.storage import is_remote
from fpvit.workers import core_count

_RESUME = "Finished shards are kept, and the same command goes on from there."

_log = logging.getLogger(__name__)


class BeamJob:
    """A Beam job holds checked pipeline options, and writes shards on the runner they name."""

    def __init__(self, options: Sequence[str]) -> None:
        self._options = pipeline_options(options)
        self._runner = self._options.view_as(StandardOptions).runner

    def require_reachable(self, parts: Sequence[Part], out: Path) -> None:
        """Refuses files that the workers are known not to reach.

        Some clusters share a disk with this machine, so on those the workers check for themselves.
        """
        if runner_kind(self._runner) != "dataflow":
            return
        files = (file for part in parts for file in local_files(part))
        if local := next(files, None) if is_remote(out) else out:
            raise InputError(
                f"Dataflow's workers cannot see {local}. Give gs:// paths for the prints, any "
                "minutiae files and --out."
            )

    def write(self, parts: Sequence[Part], out: Path, workers: int | None) -> None:
        """Writes the shards with Beam. `workers` is the number of processes for each shard."""
        if workers is None:
            workers = core_count() if self._one_at_a_time() else 1
        try:
            pipeline = beam.Pipeline(options=self._options)
        except (ImportError, ValueError) as error:
            raise InputError(f"Beam cannot start {self._runner}: {error}") from error
        (
            pipeline
            | "Start" >> beam.Create([write_tasks(parts)])
            | "List shards" >> beam.FlatMap(list_tasks)
            # A runner would otherwise fuse the steps, and leave every shard to one worker.
            | "Spread" >> beam.Reshuffle()
            | "Write shards" >> beam.Map(run_task, workers)
        )
        _log.info("Writing %d shard(s) with Beam's %s.", len(parts), self._runner)
        try:
            state = pipeline.run().wait_until_finish()
        except Exception as error:  # Each runner wraps a worker's error in its own.
            raise InputError(f"The Beam job failed: {error}\n{_RESUME}") from error
        if left := len(unwritten(parts, out)):
            raise InputError(
                f"The Beam job ended as {state} with {left} shard(s) unwritten. {_RESUME}"
            )

    def _one_at_a_time(self) -> bool:
        """Tells whether the runner writes one shard at a time, which may then use every core."""
        local = runner_kind(self._runner) == "fnapi"
        return local and self._options.view_as(DirectOptions).direct_num_workers == 1
