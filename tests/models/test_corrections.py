import json
import shutil
from pathlib import Path

import pytest

import fpvit
from fpvit.base.checksums import sealed
from fpvit.inference.model_files import calibration_in, model_path, read_description

RELEASED = json.loads((Path(__file__).parents[1] / "released/data/packaged.json").read_text())


@pytest.mark.parametrize("is_own", [False, True])
def test_a_copy_of_v1_gets_the_corrected_thresholds_unless_it_has_its_own(is_own, tmp_path):
    file = shutil.copytree(model_path("v1"), tmp_path / "copy") / "model.json"
    document, stored = json.loads(file.read_text()), json.loads(json.dumps(RELEASED["thresholds"]))
    stored["embedding"]["0.1"] += 0.01 * is_own
    document["calibration"]["thresholds"] = stored
    del document["checksum"]
    file.write_text(written := json.dumps(sealed(document)))
    corrected = fpvit.load("v1").thresholds
    assert corrected["embedding"]["0.001"] > stored["embedding"]["0.001"]
    expected = stored if is_own else corrected
    assert fpvit.load(file.parent).thresholds == expected
    assert calibration_in(read_description(file.parent)).thresholds == expected
    assert file.read_text() == written
