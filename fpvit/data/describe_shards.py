"""Says in words what a set of shards holds."""

from collections import defaultdict
from collections.abc import Mapping

from fpvit.data import schema
from fpvit.data.shards import REMEDY, Shards
from fpvit.files.checksums import naming_damage
from fpvit.terminal import aligned

_LISTED_PER_REASON = 20


def describe_shards(shards: Shards) -> str:
    """Returns aligned lines with the shards' counts, canvas, notices and unused files."""
    with naming_damage(shards.path / schema.DOCUMENT, REMEDY):
        return _describe(shards)


def _describe(shards: Shards) -> str:
    document = shards.document
    fewest, most = document["impressions"]
    origin = ", ".join(document["minutiae_from"])
    facts = {
        "shards": f"{shards.path}, from {document['source']} read as layout {document['layout']}",
        "prints": f"{document['prints']:,}",
        "fingers": f"{document['fingers']:,}"
        + (f" of {document['subjects']:,} subjects" * (document["subjects"] < document["fingers"])),
        "impressions": f"{most if fewest == most else f'{fewest} to {most}'} a finger",
        "sensors": _counts({name or "unnamed": n for name, n in document["sensors"].items()}),
        "resolutions": _counts(document["resolutions"]),
        "minutiae": f"{document['mean_minutiae']:.1f} a print ({origin})",
        "canvas": shards.settings,
    }
    if document["layout"] == schema.SYNTHETIC:
        made = " ".join(f"{key}={value}" for key, value in document["synthetic"].items())
        facts["shards"] = f"{shards.path}, synthesised with {made}"
        facts["replaced"] = f"{document['totals']['replaced']:,} print(s) that screening refused"
    if shards.form != schema.RecordForm(shards.settings):
        facts["parts"] = ", ".join(shards.form.parts)
    if spread := document.get("quality"):
        facts["quality"] = (
            f"median {spread['median']:.0f} of 100; a tenth of the prints are below "
            f"{spread['p10']:.0f}, and the lowest is {spread['lowest']:.0f}"
        )
    lines = list(facts.items())
    lines += [("notice", notice) for notice in document["notices"]]
    lines += _by_reason("failed", {label.name: why for label, why in shards.failed.items()}, shards)
    lines += _by_reason("skipped", document["skipped"], shards)
    return aligned(lines)


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name}: {count:,}" for name, count in counts.items())


def _by_reason(heading: str, reasons: Mapping[str, str], shards: Shards) -> list[tuple[str, str]]:
    files = defaultdict(list)
    for file, reason in reasons.items():
        files[reason].append(file)
    lines = []
    for reason, names in files.items():
        lines += [(heading, f"{name}: {reason}") for name in names[:_LISTED_PER_REASON]]
        if (more := len(names) - _LISTED_PER_REASON) > 0:
            where = shards.path / schema.DOCUMENT
            lines.append((heading, f"{more:,} more for that reason, each listed in {where}"))
    return lines
