import shutil

import numpy as np
import pytest

import fpvit
from fpvit.inference.model import load_model
from fpvit.inference.model_files import describe_model
from tests.support import PLAIN_RUN

OTHER = PLAIN_RUN | {"total_steps": 1, "validation.share": 0, "model.width": 16}
OTHER |= {"model.name": "minutiae_net", "loss.kind": "pairs"}


@pytest.fixture(scope="module")
def other(shards, tmp_path_factory):
    return fpvit.train("tiny", shards.path, tmp_path_factory.mktemp("other"), overrides=OTHER)


@pytest.mark.slow
def test_a_fused_score_is_the_weighted_mean_of_cosines(prints, run, other, tmp_path):
    both = fpvit.fuse([run, other], tmp_path / "both", weights=[1, 3])
    nested = fpvit.fuse([both, run], tmp_path / "nested")
    files = sorted(prints.glob("*.png"))[:4]
    first, second, joined = (fpvit.score(files, model).scores for model in (run, other, nested))
    np.testing.assert_allclose(joined, 0.625 * first + 0.375 * second, atol=1e-5)
    assert "weight 0.375" in describe_model(load_model(nested))


@pytest.mark.slow
def test_tuning_takes_the_member_that_fits(shards, run, other, tmp_path):
    both = fpvit.fuse([run, other], tmp_path / "both")
    gentle = OTHER | {"optimizer.learning_rate": 1e-7}
    tuned = fpvit.train("tiny", shards.path, tmp_path / "run", overrides=gentle, init_from=both)
    before, after = load_model(other), load_model(tuned)
    np.testing.assert_allclose(
        after.network.project.kernel[...], before.network.project.kernel[...], atol=1e-5
    )
    assert after.training["before"] == before.training


@pytest.mark.slow
def test_a_fitted_bundle_scores_as_the_fusion_of_its_members_scores(
    prints, shards, run, other, tmp_path
):
    both = fpvit.fuse([run, other], tmp_path / "both", fit=shards.path)
    assert load_model(both).network.config.weights != (0.5, 0.5)
    half = shutil.copytree(
        prints, tmp_path / "half", ignore=shutil.ignore_patterns("00000*", "*.json")
    )
    found = fpvit.evaluate(half, models=[run, other], fuse=True, fit=shards.path, out=tmp_path)
    name, fusion = found["systems"].popitem()
    assert name == f"run + {other.parent.name}"
    bundle = fpvit.evaluate(half, models=both, out=tmp_path)["systems"]["both"]
    assert fusion["eer"] == pytest.approx(bundle["eer"], abs=2e-3)
    with pytest.raises(fpvit.InputError, match="other fingers than those that are tested"):
        fpvit.evaluate(
            shards.path, models=[run, other], fuse=True, fit=prints, out=tmp_path / "new"
        )


@pytest.mark.slow
def test_two_matchers_fitted_on_one_fvc_set_beat_both_on_another(real_data, tmp_path):
    def files(name):
        return [real_data / f"peers/{peer}_scores/{name}.csv" for peer in ("nbis", "sourceafis")]

    for fit in ([], files("FVC2000_DB1_B")):
        found = fpvit.evaluate(
            scores=files("FVC2000_DB2_B"), fuse=True, fit_scores=fit, out=tmp_path
        )
        *members, fusion = (system["tar_at_far"]["0.001"] for system in found["systems"].values())
        assert fusion > max(members)
