import json

import pytest

from tests.support import command


@pytest.mark.slow
def test_training_at_least_halves_the_eer_on_unseen_fingers(tmp_path):
    assert "untrained" in command("quickstart", "--out", tmp_path).stdout
    systems = json.loads((tmp_path / "report/metrics.json").read_text())["systems"]
    assert systems["run"]["genuine_pairs"] == 180
    assert systems["run"]["eer"] < systems["untrained"]["eer"] / 2
