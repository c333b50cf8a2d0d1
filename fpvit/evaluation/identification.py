"""Computes one-to-many error rates: the CMC curve, and FNIR against FPIR."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from fpvit.evaluation.verification import Roc, roc_of_scores
from fpvit.matching.mate_ranks import Standing

LEFT_OUT_SHARE = 0.2
FPIRS = (0.1, 0.01, 0.001)


@dataclass(frozen=True)
class Protocol:
    """A protocol says who is enrolled and who searches, as positions in the list of prints."""

    gallery: Int[np.ndarray, " fingers"]
    probes: Int[np.ndarray, " probes"]
    mates: Int[np.ndarray, " probes"]  # These are positions in the gallery.
    # This is False for the fingers that open-set search leaves out of the gallery.
    on_watchlist: Bool[np.ndarray, " fingers"]


@dataclass(frozen=True)
class Search:
    """This class holds the results of closed-set and open-set search under one protocol."""

    protocol: Protocol
    # Entry k is the share of probes whose mate is among the top k + 1.
    cmc: Float[np.ndarray, " fingers"]
    # This curve's FAR is the FPIR, and its FRR is the FNIR. It is None when fewer than two fingers
    # have a probe.
    open_set: Roc | None


def draw_protocol(fingers: Int[np.ndarray, " prints"], seed: int) -> Protocol:
    """Enrols one random impression of each finger; the other impressions are the probes."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(fingers))
    enrolled_fingers, first = np.unique(fingers[order], return_index=True)
    gallery = order[first]
    probes = np.setdiff1d(order, gallery)
    mates = np.searchsorted(enrolled_fingers, fingers[probes]).astype(np.int32)
    probed = np.unique(mates)
    on_watchlist = np.ones(len(gallery), bool)
    if len(probed) > 1:
        on_watchlist[rng.permutation(probed)[: max(1, round(LEFT_OUT_SHARE * len(probed)))]] = False
    return Protocol(gallery, probes, mates, on_watchlist)


def search_rates(protocol: Protocol, standing: Standing) -> Search:
    """Computes the rates. Ties count against a mate, and a failed mate is found at no rank."""
    found = standing.mate_score > -np.inf
    hits = np.bincount(standing.rivals[found], minlength=len(protocol.gallery))
    cmc = np.cumsum(hits) / len(protocol.probes)
    mated = protocol.on_watchlist[protocol.mates]
    if mated.all():
        return Search(protocol, cmc, None)
    # A mated search succeeds only with its mate first and at or above the threshold.
    first = standing.mate_score > standing.best_other_on_watchlist
    mated_scores = np.where(first, standing.mate_score, -np.inf)
    deciding = np.where(mated, mated_scores, standing.best_other_on_watchlist)
    return Search(protocol, cmc, roc_of_scores(deciding, mated))
