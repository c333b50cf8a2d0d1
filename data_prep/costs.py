"""Estimates the time and the storage of making a data set, by making a small sample of it."""

import dataclasses
import json
import logging
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from humanize import naturalsize

from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, any_path, free_bytes, is_remote, local_path
from fpvit.base.terminal import aligned
from fpvit.base.workers import core_count, worker_count
from fpvit.data.labels import Owners
from fpvit.data.records import encode
from fpvit.data.synthesis.generator import (
    Generator,
    can_write,
    check_set,
    lacks_files,
    write_finger,
)
from fpvit.data_prep.shard_writer import DatasetPlan, record_writer, unwritten, write_shard

_SAMPLE_PRINTS, _SAMPLE_SHARDS = 32, 8
_BLOCK_BYTES = 1 << 16  # ArrayRecord pads a file to whole blocks.
_COPIES = 16  # The sample is written this often, so that the padding does not blur its size.

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Estimate:
    """This is what is left to do of a data set, and what that would take on cores like these.

    Attributes:
        prints: The number of prints that are still to be made.
        tasks: The number of shards or fingers. No more cores than that can be busy.
        sampled: The number of prints that were measured.
        core_seconds: The processor time of all the tasks.
        longest_seconds: The processor time of the largest task.
        serial_seconds: The time that more cores do not shorten, for starting and for the labels.
        size_bytes: The storage that is still needed.
    """

    prints: int = 0
    tasks: int = 0
    sampled: int = 0
    core_seconds: float = 0.0
    longest_seconds: float = 0.0
    serial_seconds: float = 0.0
    size_bytes: int = 0

    def seconds(self, cores: int) -> float:
        """Returns the time on this many cores in all, without any waiting for storage."""
        return self.serial_seconds + max(self.core_seconds / cores, self.longest_seconds)

    def facts(self, *cores: int) -> list[tuple[str, str]]:
        """Lists the findings for `terminal.aligned`, with the time on each number of `cores`."""
        if not self.prints:
            return [("prints", "none are left to make")]
        ms, kb = 1e3 * self.core_seconds / self.prints, self.size_bytes / 1e3 / self.prints
        return [
            ("prints", f"{self.prints:,} to make, which can keep {self.tasks:,} core(s) busy"),
            ("sample", f"{self.sampled} prints; {ms:.0f} ms of a core and {kb:.0f} kB each"),
            ("storage", f"about {naturalsize(self.size_bytes)}"),
            *(("time", f"about {_in_words(self.seconds(n))} on {n:,} core(s)") for n in cores),
        ]

    def report(self, out: StrPath, workers: int | None, cores: int | None) -> None:
        """Prints the findings for this machine and for `cores`, and warns of too small a disk."""
        here = core_count()
        if workers is not None:
            here = min(here, worker_count(workers, workers))
        print(aligned(self.facts(here, *filter(None, [cores]))))
        if not is_remote(out) and self.size_bytes > (free := free_bytes(any_path(out))):
            sizes = naturalsize(self.size_bytes), out, naturalsize(free)
            _log.warning("The set needs %s in %s, and only %s is free.", *sizes)


def estimate_shards(plan: DatasetPlan) -> Estimate:
    """Estimates the rest of a planned set. It writes only to the temporary folder."""
    if not (shards := [plan.shards[index] for index in unwritten(plan.shards, plan.out)]):
        return Estimate()
    chosen, form = shards[:: -(-len(shards) // _SAMPLE_SHARDS)], plan.form
    started = time.process_time()
    list(shards[0].prints.sample(1).outcomes(form, 1))  # This loads what the front end needs.
    samples = [shard.prints.sample(_SAMPLE_PRINTS // len(chosen)) for shard in chosen]
    with tempfile.TemporaryDirectory() as scratch:
        ready = time.process_time()
        outcomes = [one for sample in samples for one in sample.outcomes(form, 1)]
        write_shard(dataclasses.replace(shards[0], path=f"{scratch}/sample"), outcomes)
        spent_s = time.process_time() - ready
        usable = [(one.product, label) for label, one in outcomes if label and one.product]
        records = [encode(canvas, label, form) for canvas, label in usable]
        empty, full = (_stored_bytes(records * copies, Path(scratch)) for copies in (0, _COPIES))
    if not usable:
        raise InputError(f"No print of the sample could be used: {outcomes[0][1].failure}")
    lines = "".join(json.dumps(dataclasses.asdict(label)) + "\n" for _, label in usable).encode()
    labelling = time.process_time()
    owners = Owners.of_lines([lines * _COPIES])
    labels_s = (time.process_time() - labelling) / _COPIES
    size = (full - empty + len(owners.to_bytes())) / _COPIES + len(lines)
    sizes, sampled = [len(shard.prints) for shard in shards], sum(map(len, samples))
    scale = sum(sizes) / sampled
    return Estimate(
        prints=sum(sizes),
        tasks=len(shards),
        sampled=sampled,
        core_seconds=scale * spent_s,
        longest_seconds=max(sizes) / sampled * spent_s,
        serial_seconds=ready - started + scale * labels_s,
        size_bytes=round(scale * size + len(shards) * max(empty - _BLOCK_BYTES // 2, 0)),
    )


def estimate_images(
    out: StrPath, fingers: int, impressions: int, truth: bool = False, **settings: Any
) -> Estimate:
    """Estimates the rest of a folder of synthetic images. The arguments are as in `synthesize`."""
    out, generator = local_path(out), Generator(**settings)
    check_set(fingers, impressions, generator.seed, generator.wear)
    can_write(out, generator, fingers, impressions, truth)
    left: Sequence[int] = range(1, fingers + 1)
    if out.is_dir():
        left = [n for n in left if lacks_files(out, generator, impressions, truth, n)]
    if not left:
        return Estimate()
    sample = left[: max(1, _SAMPLE_PRINTS // impressions)]
    with tempfile.TemporaryDirectory() as scratch:
        started = time.process_time()
        for number in sample:
            write_finger(Path(scratch), generator, impressions, truth, number)
        each_s = (time.process_time() - started) / len(sample)
        size = sum(file.stat().st_size for file in Path(scratch).iterdir()) / len(sample)
    counts = len(left) * impressions, len(left), len(sample) * impressions
    return Estimate(*counts, len(left) * each_s, each_s, size_bytes=round(len(left) * size))


def _stored_bytes(records: Sequence[bytes], folder: Path) -> int:
    with record_writer(folder / "copies") as writer:
        for record in records:
            writer.write(record)
    return (folder / "copies").stat().st_size


def _in_words(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 6000 else f"{seconds / 3600:,.1f} hours"
