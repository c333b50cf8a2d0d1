import json
import shutil
from pathlib import Path

import pytest

import fpvit
from fpvit import InputError
from fpvit.base import storage
from fpvit.base.checksums import sealed
from fpvit.inference import model as bundle
from fpvit.inference.model_files import calibration_in, model_path, read_description

RELEASED = json.loads((Path(__file__).parents[1] / "released/data/packaged.json").read_text())


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run / "model", tmp_path / "copy")


def test_saving_what_was_loaded_gives_the_same_files(run, tmp_path):
    bundle.save_model(bundle.load_model(run), tmp_path)
    for file in (run / "model").iterdir():
        assert (tmp_path / file.name).read_bytes() == file.read_bytes()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda document: document.update(format_version=2), "Upgrade fpvit"),
        (lambda document: document["canvas"].update(front_end=99), "front_end is 99"),
        (lambda document: document["architecture"].update(name="other"), "unknown architecture"),
        (lambda document: document["architecture"].update(depth=2), "do not fit"),
        (lambda document: document["canvas"].update(map_channels=3), "do not fit"),
        (lambda document: document.pop("weights"), "damaged"),
    ],
)
def test_a_changed_description_is_refused(edit, message, copy):
    document = json.loads((copy / "model.json").read_text())
    edit(document)
    (copy / "model.json").write_text(json.dumps(sealed(document)))
    with pytest.raises(InputError, match=message):
        bundle.load_model(copy)


def test_missing_and_truncated_weights_are_refused(copy):
    (weights,) = copy.glob("*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4])
    with pytest.raises(InputError, match="cut short"):
        bundle.load_model(copy)
    weights.unlink()
    with pytest.raises(InputError, match="is missing"):
        bundle.load_model(copy)
    with pytest.raises(InputError, match="holds no model weights"):
        bundle.load_model(copy.parent)


def test_an_interrupted_save_leaves_the_old_model(copy, monkeypatch):
    model = bundle.load_model(copy)
    model.network.class_token[...] = model.network.class_token[...] * 0 + 7
    write = storage.write_bytes
    monkeypatch.setattr(
        storage,
        "write_bytes",
        lambda path, data, **more: 1 / 0 if path.suffix == ".json" else write(path, data, **more),
    )
    with pytest.raises(ZeroDivisionError):
        bundle.save_model(model, copy)
    assert bundle.load_model(copy).network.class_token[...].max() < 1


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
