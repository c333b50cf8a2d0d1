import numpy as np

import fpvit
from fpvit import plots


def test_the_plots_show_the_figures():
    rng = np.random.default_rng(0)
    fingers = np.arange(600) // 6
    vectors = rng.normal(size=(100, 24))[fingers] + rng.normal(size=(600, 24))
    result = fpvit.evaluate_embeddings(vectors / np.linalg.norm(vectors, axis=1)[:, None], fingers)

    far, frr = plots.plot_det({"a": result}).axes[0].lines[0].get_data()
    assert abs(far[np.abs(far - frr).argmin()] - result.roc.eer) < 0.002
    assert abs(frr[far <= 0.01].min() - (1 - result.roc.tar_at(0.01))) < 0.002
    ranks, cmc = plots.plot_cmc({"a": result}).axes[0].lines[0].get_data()
    assert (ranks[4], cmc[4]) == (5, result.metrics()["search"]["cmc"]["5"])
    impostor, genuine = (p.get_data() for p in plots.plot_scores("a", result).axes[0].patches)
    middles = (genuine.edges[1:] + genuine.edges[:-1]) / 2
    np.testing.assert_allclose(
        [impostor.values @ middles, genuine.values @ middles], [0, 0.5], atol=0.03
    )


def test_no_threshold_makes_a_failed_print_succeed():
    fingers = np.arange(80) // 4
    vectors = np.eye(20)[fingers]
    vectors[::4] = np.nan  # One print of each finger, which is in three of its six pairs.
    result = fpvit.evaluate_embeddings(vectors, fingers)

    assert plots.plot_det({"a": result}).axes[0].lines[0].get_ydata().min() == 0.5
    search = result.search.protocol
    found = (search.probes % 4 > 0) & (search.gallery[search.mates] % 4 > 0)
    missed = np.mean(~found[search.on_watchlist[search.mates]])
    assert plots.plot_open_set({"a": result}).axes[0].lines[0].get_ydata().min() == missed
