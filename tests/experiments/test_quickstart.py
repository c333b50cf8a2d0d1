import json

from tests.support import command


def test_training_at_least_halves_the_eer_on_unseen_fingers(tmp_path):
    done = command("quickstart", "--out", tmp_path)
    systems = json.loads((tmp_path / "report/metrics.json").read_text())["systems"]
    assert systems["run"]["genuine_pairs"] == 300
    assert systems["run"]["eer"] < systems["untrained"]["eer"] / 2
    assert f"{systems['run']['eer']:.3%}" in done.stdout
