"""Measures each set of the Fingerprint Verification Competitions, beside its published figures."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fpvit.data_prep.layouts import FvcSet
from fpvit.evaluation import systems
from fpvit.evaluation.protocols import Comparisons
from fpvit.evaluation.systems import Entry, Scored
from fpvit.evaluation.trials import ListedTrials, Pairs

_OTHERS = "other prints"
_WITHOUT_YEAR = re.compile(r"(.*/)?DB\d[ _-]?[AB]/", re.IGNORECASE)
_WHOLE_SET = sorted(f"{finger}_{take}" for finger in range(1, 101) for take in range(1, 9))
_COUNTS = ("genuine_pairs", "impostor_pairs", "unsupported_fars")
_FIGURES = ("eer", "fmr100", "fmr1000", "zero_fmr", "tar_at_far", "threshold_at_far")

_log = logging.getLogger(__name__)


class Published(NamedTuple):
    """This tuple holds what was published of one system, on the "A" sets under the FVC protocol."""

    figure: str  # This is a key of metrics.json.
    source: str
    percent: dict[int, tuple[float, ...]]  # Each year has its databases from DB1 on.


_LDRF_PAPER = "Table III of Duan et al., arXiv:2311.18576v2"
PUBLISHED = {
    "Best entrant": Published(
        "eer",
        "the competitions' result pages at bias.csr.unibo.it",
        {
            2000: (0.67, 0.61, 3.64, 1.99),
            2002: (0.10, 0.14, 0.37, 0.10),
            2004: (1.97, 1.58, 1.18, 0.61),
        },
    ),
    "VeriFinger 12.0": Published(
        "fmr1000",
        _LDRF_PAPER,
        {2000: (0.11, 0.04, 0.50), 2002: (0.11, 0.07, 0.57), 2004: (1.07, 2.21, 0.14)},
    ),
    "AFR-Net": Published(
        "fmr1000",
        "one vector, Table 3 of Grosz and Jain, arXiv:2211.13897v2",
        {2002: (0.14, 0.04, 1.57), 2004: (0, 0.64, 0)},
    ),
    "LDRF": Published(
        "fmr1000",
        _LDRF_PAPER,
        {2000: (1.21, 0.54, 2.71), 2002: (0.82, 0.32, 5.07), 2004: (1.36, 1.71, 2.50)},
    ),
}
SOURCES = " ".join(
    [
        "The figures with a dagger are second-hand, and have not been checked against their "
        "sources. They are as benchmarks/SOTA.md of github.com/m-mutti/fingerprint-from-image "
        "cites them.",
        *(f"{name}: {one.source}." for name, one in PUBLISHED.items()),
    ]
)


def sets_of(root: str, names: Sequence[str]) -> list[str]:
    """Names the FVC set of each print by its folders. The list is empty if no print is in one."""
    found: dict[str, FvcSet | str] = {}
    folders = [name.rpartition("/")[0] for name in names]
    for folder in set(folders):
        undated = _WITHOUT_YEAR.match(f"{folder}/")
        named = FvcSet.holding(f"{root}/{folder}".rstrip("/") + "/")
        found[folder] = named or (undated[0].rstrip("/") if undated else _OTHERS)
    if set(found.values()) <= {_OTHERS}:
        return []
    # Two copies of one set go by their folders.
    copies = Counter(map(str, set(found.values())))
    titles = {
        folder: one.folder.removeprefix(root).strip("/")
        if isinstance(one, FvcSet) and copies[str(one)] > 1
        else str(one)
        for folder, one in found.items()
    }
    return [titles[folder] for folder in folders]


def by_set(scored: Scored) -> dict[str, Entry]:
    """Measures each set as if it were alone, and adds the published figures of a whole one."""
    compared, trials, entries = scored.compared, scored.trials, {}
    assert isinstance(trials, ListedTrials)
    sets, subjects = np.array(compared.sets), compared.owners.subjects
    for title in sorted(set(compared.sets)):
        inside = sets == title
        own, places = trials.between(inside, inside), np.cumsum(inside) - 1
        if not all(own.counts):
            _log.warning("%s lacks genuine or impostor pairs, and so has no row.", title)
            continue
        names = np.array(compared.names)[inside].tolist()
        pairs = Pairs(places[own.first], places[own.second])
        alone = Comparisons(names, compared.owners.fingers[inside], subjects[inside], pairs=pairs)
        found = systems.measure(systems.score_array(own.scores, alone, seed=0)).metrics()
        entries[title] = {key: found[key] for key in (*_COUNTS, *_FIGURES)} | {
            "intervals": {key: found["intervals"][key] for key in _FIGURES},
            "failed_prints": len(scored.failed.keys() & names),
            "published": _published(title) if _is_whole(alone) else {},
        }
    return entries


def _is_whole(compared: Comparisons) -> bool:
    """Tells whether these are 100 fingers x 8, with the competition's own names and labels."""
    stems = [name.rpartition("/")[2] for name in compared.names]
    labels = set(zip((stem.partition("_")[0] for stem in stems), compared.fingers, strict=True))
    return sorted(stems) == _WHOLE_SET and len(labels) == len(set(compared.fingers)) == 100


def _published(title: str) -> dict[str, float]:
    """Returns each system's published figure on a set, as a fraction."""
    return {
        system: round(percent / 100, 6)
        for system, one in PUBLISHED.items()
        for year, figures in one.percent.items()
        for database, percent in enumerate(figures, start=1)
        if title.removesuffix(" A") == f"FVC{year} DB{database}"
    }
