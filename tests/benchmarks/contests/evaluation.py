"""TAR and EER of all pairs."""

import numpy as np
from sklearn.metrics import roc_curve

import fpvit
from tests.benchmarks.pairs import clustered
from tests.benchmarks.timing import Contest

FAR = 0.001


def evaluate(scale, ceilings):
    embeddings, fingers = clustered(round(10_000 * scale))
    pairs = len(fingers) * (len(fingers) - 1) // 2

    def ours():
        """This also finds the TAR at five more FARs, and the search figures."""
        roc = fpvit.evaluate_embeddings(embeddings, fingers).roc
        return roc.tar_at(FAR), roc.eer

    def peer():
        upper = np.triu(np.ones((len(fingers),) * 2, bool), 1)
        scores = (embeddings @ embeddings.T)[upper]
        far, tar, _ = roc_curve((fingers[:, None] == fingers)[upper], scores)
        return tar[far <= FAR].max(), np.interp(0, far + tar - 1, far)

    def check(ours, theirs, _):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)

    ceiling = ceilings.float32 / (2 * embeddings.shape[1]) / 1e6
    return Contest(pairs / 1e6, "M pairs", ours, {"scikit-learn": peer}, check, ceiling=ceiling)
