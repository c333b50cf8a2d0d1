import numpy as np
import pytest

import fpvit
from fpvit.models.bundle import load_model
from fpvit.models.summary import describe_model
from tests.support import PLAIN_RUN

OTHER = PLAIN_RUN | {"total_steps": 1, "validation.share": 0, "model.width": 16}


@pytest.fixture(scope="module")
def other(shards, tmp_path_factory):
    return fpvit.train(
        "minutiae_net", shards.path, tmp_path_factory.mktemp("other"), overrides=OTHER
    )


def test_a_fused_score_is_the_weighted_mean_of_cosines(prints, run, other, tmp_path):
    both = fpvit.fuse([run, other], tmp_path / "both", weights=[1, 3])
    nested = fpvit.fuse([both, run], tmp_path / "nested")
    files = sorted(prints.glob("*.png"))[:4]
    first, second, joined = (fpvit.score(files, model).scores for model in (run, other, nested))
    np.testing.assert_allclose(joined, 0.625 * first + 0.375 * second, atol=1e-5)
    assert "weight 0.375" in describe_model(load_model(nested))


def test_tuning_takes_the_member_that_fits(shards, run, other, tmp_path):
    both = fpvit.fuse([run, other], tmp_path / "both")
    gentle = OTHER | {"optimizer.learning_rate": 1e-7}
    tuned = fpvit.train(
        "minutiae_net", shards.path, tmp_path / "run", overrides=gentle, init_from=both
    )
    before, after = load_model(other), load_model(tuned)
    np.testing.assert_allclose(
        after.network.project.kernel[...], before.network.project.kernel[...], atol=1e-5
    )
    assert after.training["before"] == before.training
