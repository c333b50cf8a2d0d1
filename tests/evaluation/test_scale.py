import json
import subprocess
import sys
from pathlib import Path

import pytest
from scipy import stats

from tests.support import ON_CPU


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
@pytest.mark.parametrize("count", [25_000, 100_000])
def test_a_matrix_of_more_than_two_gib_is_evaluated_within_two(count):
    line = [sys.executable, "-m", "tests.benchmarks.pairs", str(count)]
    result = json.loads(subprocess.check_output(line, cwd=Path(__file__).parents[2], env=ON_CPU))
    assert result["peak_mib"] < 2048
    assert result["genuine_pairs"] == count * 9 // 2
    assert result["impostor_pairs"] == count * (count - 10) // 2
    # The cosine of two random directions in 384 dimensions has a beta distribution.
    for far in ("0.1", "0.001", "0.000001"):
        expected = 2 * stats.beta(383 / 2, 383 / 2).isf(float(far)) - 1
        assert result["threshold_at_far"][far] == pytest.approx(expected, rel=0.01)
