import json
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import fpvit
from fpvit.cli.main import main
from fpvit.matching.matcher import Calibration, Features, Matcher, to_codes

PRINTS = Path(__file__).parents[1] / "released/data/prints"


@pytest.mark.parametrize("width", [5, 64, 1024])
def test_a_score_is_scipys_hamming_distance(width):
    vectors = np.random.default_rng(width).normal(size=(9, width)).astype(np.float32)
    packed = to_codes(vectors)
    assert packed.dtype == np.uint8 and packed.shape == (9, -(-width // 8))
    expected = 1 - 2 * cdist(vectors[:4] > 0, vectors > 0, "hamming")
    found = Matcher("codes", Calibration()).scores(
        Features(vectors[:4], None), Features(vectors, None)
    )
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_the_first_value_is_the_highest_bit_and_a_code_has_at_most_128_bytes():
    assert to_codes(np.array([1, -1, 0, -1, -1, -1, -1, 2, 3])).tolist() == [129, 128]
    with pytest.raises(fpvit.InputError, match="1,025 values"):
        to_codes(np.ones(1025))


def test_the_written_codes_give_the_score_that_compare_decides_on(tmp_path, capsys):
    files = [str(PRINTS / f"000001_{index}.png") for index in (1, 2)]
    common = ["--model=latest", "--bits", "--workers=1"]
    assert main(["embed", *files, f"--out={tmp_path}/a.npz", *common]) == 0
    first, second = np.load(tmp_path / "a.npz")["codes"]
    assert first.nbytes <= 128
    capsys.readouterr()
    assert main(["compare", *files, "--json", "--far=0.000001", *common[:2]]) == 0
    result = json.loads(capsys.readouterr().out)
    differing = sum(int(byte).bit_count() for byte in first ^ second)
    assert result["score"] == pytest.approx(1 - 2 * differing / (8 * len(first)), abs=0.005)
    assert result["threshold"] == fpvit.load("latest").thresholds["codes"]["0.000001"]
    assert result["match"] == (result["score"] >= result["threshold"])
    assert main(["compare", *files, "--rerank", *common[:2]]) == 2
