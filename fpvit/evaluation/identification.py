"""Computes one-to-many error rates: the CMC curve, and FNIR against FPIR."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from fpvit.evaluation.intervals import Estimates, Rate, estimates_of, grain_of, rate_key
from fpvit.evaluation.trials import ListedTrials, Owners
from fpvit.evaluation.verification import Roc, roc_of_scores
from fpvit.matching.scores import MateRanks

LEFT_OUT_SHARE = 0.2
FPIRS = (0.1, 0.01, 0.001)
RANKS = (1, 2, 3, 5, 10, 20, 50, 100)


@dataclass(frozen=True)
class SearchProtocol:
    """A protocol says who is enrolled and who searches, as positions in the list of prints."""

    gallery: Int[np.ndarray, " enrolled"]  # It begins with one print of each finger.
    probes: Int[np.ndarray, " probes"]
    mates: Int[np.ndarray, " probes"]  # These are positions in the gallery, or -1 for a stranger.
    # This is False for the fingers that open-set search leaves out of the gallery.
    on_watchlist: Bool[np.ndarray, " fingers"]
    layers: tuple[int, ...] = ()  # This is as for `best_of_layers`.

    @property
    def mated(self) -> Bool[np.ndarray, " probes"]:
        """Whether the finger of each probe is enrolled for open-set search."""
        return (self.mates >= 0) & self.on_watchlist[self.mates]


@dataclass(frozen=True)
class Search:
    """This class holds the results of closed-set and open-set search under one protocol."""

    protocol: SearchProtocol
    # Entry k is the share of probes whose mate is among the top k + 1.
    cmc: Float[np.ndarray, " fingers"]
    # This curve's FAR is the FPIR, and its FRR is the FNIR. It is None when fewer than two fingers
    # have a probe.
    open_set: Roc | None
    ranks: MateRanks


def draw_protocol(fingers: Int[np.ndarray, " prints"], seed: int) -> SearchProtocol:
    """Enrols one random impression of each finger; the other impressions are the probes."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(fingers))
    enrolled_fingers, first = np.unique(fingers[order], return_index=True)
    gallery = order[first]
    probes = np.setdiff1d(order, gallery)
    mates = np.searchsorted(enrolled_fingers, fingers[probes]).astype(np.int32)
    return SearchProtocol(gallery, probes, mates, _watchlist(len(gallery), mates, rng))


def gallery_protocol(fingers: Int[np.ndarray, " prints"], probes: int, seed: int) -> SearchProtocol:
    """Searches for the first `probes` prints in a gallery of all the others.

    Some fingers are left out for open-set search only if no probe is a stranger already.
    """
    enrolled, own, sizes = np.unique(fingers[probes:], return_inverse=True, return_counts=True)
    place = np.argsort(np.argsort(-sizes, kind="stable"))
    order = np.argsort(own, kind="stable")
    layer = np.arange(len(own)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    gallery = probes + order[np.lexsort((place[own[order]], layer))]
    mate_of = np.full(fingers.max() + 1, -1, np.int32)
    mate_of[enrolled] = place
    mates, on_watchlist = mate_of[fingers[:probes]], np.ones(len(enrolled), bool)
    if (mates >= 0).all():
        on_watchlist = _watchlist(len(enrolled), mates, np.random.default_rng(seed))
    layers = tuple(np.bincount(layer).tolist())
    return SearchProtocol(gallery, np.arange(probes), mates, on_watchlist, layers)


def _watchlist(fingers: int, mates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    probed, on_watchlist = np.unique(mates), np.ones(fingers, bool)
    if len(probed) > 1:
        on_watchlist[rng.permutation(probed)[: max(1, round(LEFT_OUT_SHARE * len(probed)))]] = False
    return on_watchlist


def search_rates(protocol: SearchProtocol, ranks: MateRanks) -> Search:
    """Computes the rates. Ties count against a mate, and a failed mate is found at no rank."""
    has_mate = protocol.mates >= 0
    found = has_mate & (ranks.mate_score > -np.inf)
    hits = np.bincount(ranks.rivals[found], minlength=len(protocol.on_watchlist))
    cmc, mated = np.cumsum(hits) / has_mate.sum(), protocol.mated
    open_set = None if mated.all() else roc_of_scores(_deciding(protocol, ranks), mated)
    return Search(protocol, cmc, open_set, ranks)


def search_estimates(search: Search, owners: Owners) -> Estimates:
    """Puts intervals around the figures of a search. They hold for a gallery of this size."""
    protocol, ranks = search.protocol, search.ranks
    probes, has_mate = protocol.probes, protocol.mates >= 0
    others = np.where(has_mate, protocol.gallery[protocol.mates], probes)
    grain = grain_of(np.bincount(np.append(probes[has_mate], others[has_mate])))
    searches, found = owners.count(probes[has_mate]), {}
    for rank in (rank for rank in RANKS if rank <= len(search.cmc)):
        hit = has_mate & (ranks.mate_score > -np.inf) & (ranks.rivals < rank)
        share, hits = float(search.cmc[rank - 1]), owners.count(probes[hit])
        rate = Rate.of(share, hits, searches, int(has_mate.sum()), grain)
        found[f"search/cmc/{rank}"] = rate.estimate()
    if search.open_set:
        trials = ListedTrials(owners, probes, others, _deciding(protocol, ranks), protocol.mated)
        rates = estimates_of(trials, FPIRS)
        for key in map(rate_key, FPIRS):
            if tpir := rates.get(f"tar_at_far/{key}"):
                found[f"search/fnir_at_fpir/{key}"] = tpir.complement()
    return found


def _deciding(protocol: SearchProtocol, ranks: MateRanks) -> Float[np.ndarray, " probes"]:
    """Returns the score of each open-set search that is compared with the threshold."""
    # A mated search succeeds only with its mate first and at or above the threshold.
    first = ranks.mate_score > ranks.best_other_on_watchlist
    mated_scores = np.where(first, ranks.mate_score, -np.inf)
    return np.where(protocol.mated, mated_scores, ranks.best_other_on_watchlist)
