"""Turns written shards into a TFDS data set with fpvit's own metadata, or adds them to one."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fpvit.data import schema
from fpvit.data.labels import Owners
from fpvit.data.shards import Shards, blocks_of
from fpvit.data_prep.shard_writer import REQUESTS_AT_ONCE, Part, Totals, read_receipt
from fpvit.files.checksums import OF_FILES, sha256_of
from fpvit.files.storage import atomic, write_document
from fpvit.inputs.sources import Tally
from fpvit.inputs.verdicts import summary_of

# The shards of a set that can grow are named without their count, so that none is ever renamed.
_GROWING_NAMES = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_INDEX}"
_KEPT_OF_EARLIER = ("content_digest", "prints", "fingers", "subjects", "most_minutiae")


@dataclass(frozen=True)
class ShardSet:
    """This is the plan of a set of shards.

    Attributes:
        out: The folder of the set.
        form: What its records hold.
        about: The keys of fpvit.json that say where the prints come from.
        parts: The shards that the finished set in `out`, if there is one, does not have.
        before: That finished set.
    """

    out: Path
    form: schema.RecordForm
    about: dict[str, Any]
    parts: Sequence[Part]
    before: Shards | None = None

    @property
    def can_grow(self) -> bool:
        """Whether a later command may append fingers."""
        return self.about["layout"] == schema.SYNTHETIC


def assemble(wanted: ShardSet) -> None:
    """Writes the labels and the metadata of a set whose shards are all written.

    No shard of an earlier set is touched. The small files are made first and then put in place
    together, with the document that marks the set as finished last.
    """
    out, before = wanted.out, wanted.before
    totals, failed, lengths, sizes, earlier = Totals(), [], {}, {}, []
    with contextlib.ExitStack() as stack:
        names = (schema.LABELS, schema.OWNERS, *schema.TFDS_METADATA)
        # The labels are replaced first, and their new size tells a reader what is going on.
        small = {name: stack.enter_context(atomic(out / name)) for name in reversed(names)}
        with small[schema.LABELS].open("wb") as labels:
            if before is not None:
                labels.writelines(before.label_text())
                totals.add(before.document["totals"])
                failed, lengths = list(before.document["failed"]), _lengths_of(before)
                sizes = {name: before.document["files"][name] for name in lengths}
                last = {key: before.document[key] for key in _KEPT_OF_EARLIER}
                earlier = [*before.document["earlier"], last | {"failed": len(failed)}]
            for part, receipt in zip(wanted.parts, _receipts(wanted.parts), strict=True):
                labels.write(receipt["labels"].encode())
                totals.add(receipt["totals"])
                failed += receipt["failed"]
                lengths[part.name], sizes[part.name] = (
                    receipt["labels"].count("\n"),
                    receipt["size"],
                )
        reasons = {item["label"]["name"]: item["reason"] for item in failed}
        tally = Tally(reasons, totals.resolutions, totals.notices, totals.examples)
        tally.require_some()
        text = small[schema.LABELS]
        owners = Owners.of_lines(blocks_of(text, text.stat().st_size, None))
        small[schema.OWNERS].write_bytes(owners.to_bytes())
        for name, content in _tfds_metadata(wanted, lengths, sum(sizes.values())).items():
            small[name].write_bytes(content)
        document = dataclasses.asdict(wanted.form) | wanted.about | _summary(owners, totals)
        document |= {
            "notices": tally.notice_lines(),
            "failed": failed,
            "files": {name: small[name].stat().st_size for name in names[:2]} | sizes,
            OF_FILES: {name: sha256_of(file) for name, file in small.items()},
        }
        if wanted.can_grow:
            document |= {"totals": vars(totals), "lengths": [*lengths.values()], "earlier": earlier}
    for file in list(out.iterdir()):  # An unfinished command with other inputs may have left some.
        if file.name.startswith(f"{schema.RECORD_FILES}-") and file.name not in lengths:
            file.unlink()
    write_document(out / schema.DOCUMENT, schema.KIND, schema.VERSION, document)


def _lengths_of(shards: Shards) -> dict[str, int]:
    """Counts each shard's records without TFDS's file, which a killed extension has replaced."""
    names = sorted(shards.document["files"].keys() - {schema.LABELS, schema.OWNERS})
    return dict(zip(names, shards.document["lengths"], strict=True))


def _receipts(parts: Sequence[Part]) -> Iterator[dict[str, Any]]:
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        for start in range(0, len(parts), 8 * REQUESTS_AT_ONCE):
            yield from threads.map(read_receipt, parts[start : start + 8 * REQUESTS_AT_ONCE])


def _summary(owners: Owners, totals: Totals) -> dict[str, Any]:
    impressions, prints = np.bincount(owners.fingers), len(owners.fingers)
    minutiae = {int(count): n for count, n in totals.minutiae.items()}
    qualities = {float(value): n for value, n in totals.qualities.items()}
    return {
        "prints": prints,
        "fingers": len(impressions),
        "subjects": len(owners.subject_names),
        "impressions": [int(impressions.min()), int(impressions.max())],
        "sensors": dict(sorted(totals.sensors.items())),
        "resolutions": totals.resolutions,
        "mean_minutiae": sum(count * n for count, n in minutiae.items()) / prints,
        "most_minutiae": max(minutiae),
        "quality": summary_of([value for value, n in qualities.items() for _ in range(n)]),
        "content_digest": totals.content,
    }


def _tfds_metadata(wanted: ShardSet, lengths: dict[str, int], size: int) -> dict[str, bytes]:
    """Returns the content of TFDS's files. TFDS gets only names, so it never opens a bucket."""
    import tensorflow_datasets as tfds  # It is slow to import.

    with tempfile.TemporaryDirectory() as scratch:
        for name in lengths:
            Path(scratch, name).touch()
        names = tfds.core.ShardedFileTemplate(data_dir=scratch)
        if wanted.can_grow:
            names = names.replace(template=_GROWING_NAMES)
        split = tfds.core.SplitInfo(schema.SPLIT, list(lengths.values()), size, names)
        tfds.folder_dataset.write_metadata(
            data_dir=scratch,
            features=schema.features(wanted.form),
            split_infos=[split],
            version="1.0.0",
            filename_template=names.template,
            description="Fingerprint canvases with precomputed minutiae maps, prepared by fpvit.",
            check_data=False,  # The check needs TensorFlow.
        )
        return {name: Path(scratch, name).read_bytes() for name in schema.TFDS_METADATA}
