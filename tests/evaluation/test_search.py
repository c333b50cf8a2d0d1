import numpy as np
import pytest

import fpvit
from fpvit.evaluation.score_files import PairScores
from fpvit.evaluation.systems import evaluate_pairs
from fpvit.matching import scores as mate_ranks


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("route", ["embeddings", "pairs"])
def test_against_brute_force(seed, route, monkeypatch):
    monkeypatch.setattr(mate_ranks, "_SCORES_PER_DEVICE", 1)  # Several blocks of probes.
    rng = np.random.default_rng(seed)
    fingers = rng.integers(0, 60, 260)
    # Entries of a quarter make every score exact, and many of them equal.
    embeddings = np.sign(rng.normal(size=(60, 16))[fingers] + 0.6 * rng.normal(size=(260, 16))) / 4
    embeddings[rng.integers(0, 260, 6)] = np.nan
    scores = np.nan_to_num(embeddings @ embeddings.T, nan=-np.inf)
    if route == "embeddings":
        result = fpvit.evaluate_embeddings(embeddings, fingers, seed=seed)
    else:
        pairs = np.triu_indices(260, 1)
        result = evaluate_pairs(
            PairScores([""] * 260, *pairs, scores[pairs], [], ()), fingers, seed=seed
        )

    protocol = result.search.protocol
    assert sorted(fingers[protocol.gallery]) == sorted(set(fingers))
    assert sorted([*protocol.gallery, *protocol.probes]) == list(range(260))
    assert (~protocol.on_watchlist).sum() == round(0.2 * len(set(fingers[protocol.probes])))

    def candidates(probe, gallery):
        """Best first, with the mate behind all that it ties with."""
        ranked = [(scores[probe, entry], fingers[entry] != fingers[probe]) for entry in gallery]
        return sorted((item for item in ranked if item[0] > -np.inf), reverse=True)

    for rank in (1, 2, 5, len(protocol.gallery)):
        tops = [candidates(probe, protocol.gallery)[:rank] for probe in protocol.probes]
        hits = [any(not other for _, other in top) for top in tops]
        assert result.search.cmc[rank - 1] == pytest.approx(np.mean(hits))

    watchlist = protocol.gallery[protocol.on_watchlist]
    best = [[*candidates(probe, watchlist), (-np.inf, True)][0] for probe in protocol.probes]
    top_score, wrong = np.array(best).T
    mated = np.isin(fingers[protocol.probes], fingers[watchlist])
    for limit in (0.5, 0.1):
        fnir = min(
            np.mean((wrong[mated] == 1) | (top_score[mated] < threshold))
            for threshold in np.arange(-1, 1.2, 1 / 16)
            if np.mean(top_score[~mated] >= threshold) <= limit
        )
        assert 1 - result.search.open_set.tar_at(limit) == pytest.approx(fnir)
    assert result.metrics()["search"]["fnir_at_fpir"]["0.1"] == pytest.approx(fnir)
