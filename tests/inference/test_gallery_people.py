"""Tests verification, the search for duplicates, and the move to another model."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fpvit
from fpvit.cli.main import main
from fpvit.front_ends.resolver import each_source
from fpvit.inference import gallery_store, gallery_upkeep
from fpvit.inference.decisions import decide
from fpvit.matching.matcher import Calibration, Matcher
from fpvit.prints.minutiae import ON_TRACE
from tests.containers import transaction, type_14
from tests.rounding import rounding_bound

TESTS = Path(__file__).parents[1]
PRINTS, NEW_MODEL = TESTS / "released/data/prints", TESTS / "stored/v1/fused"
IMAGES = sorted(PRINTS.glob("*.png"))
FILES = sorted((TESTS / "stored/templates").glob("*.fpt"))
GOLDEN = dict(np.load(TESTS / "released/data/scores.npz"))


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    """Ann has the first two fingers, and Bo the third. The templates choose the model."""
    gallery = fpvit.Gallery(tmp_path_factory.mktemp("people") / "people.db", workers=1)
    enrolment = gallery.enroll([FILES[0], IMAGES[2]], id="ann", check_duplicates=True)
    assert (list(enrolment.quality), enrolment.duplicates) == (["000001_1", "000002_1"], [])
    gallery.enroll(FILES[4].read_bytes(), id="bo")
    return gallery


@pytest.fixture
def copy(people, tmp_path):
    return fpvit.Gallery(shutil.copy(people.path, tmp_path), workers=1)


@pytest.mark.parametrize("mode", ["embedding", "rerank"])
def test_a_claim_is_checked_against_all_the_prints_of_its_id(mode, people):
    how = {"rerank": mode == "rerank"}
    one, two = people.verify("bo", FILES[5], **how), people.verify("ann", FILES[3], **how)
    assert one == fpvit.compare(FILES[5], FILES[4], **how)
    assert two and two.score == pytest.approx(GOLDEN[mode][3, 2], abs=2e-3)
    assert two.threshold == fpvit.compare(*FILES[:2], far=0.0005, **how).threshold > one.threshold
    assert people.verify("ann", FILES[5], **how).match is False
    assert people.search(FILES[3], **how)[0].candidates[0].score == pytest.approx(
        two.score, abs=rounding_bound(64**2)
    )


def test_two_fingers_that_each_fall_short_pass_together():
    first, mate, second, other_mate = map(fpvit.Template.from_bytes, FILES[:4])
    low, high = sorted([first.embedding @ mate.embedding, second.embedding @ other_mate.embedding])
    known = {"0.001": low - 0.02, "0.0005": low - 0.01, "0.00025": high + 0.01}
    how = Matcher("embedding", Calibration(thresholds={"embedding": known})), None
    result = decide([mate, other_mate], [first, second], *how)
    assert result and (result.score, result.threshold) == pytest.approx((low, low - 0.01))
    stranger = fpvit.Template.from_bytes(FILES[5])
    assert not decide([mate, stranger], [first, second], *how)


def test_the_verify_command(people, tmp_path, capsys):
    def call(*arguments, status=0):
        assert main(["verify", str(people.path), *map(str, arguments)]) == status
        return capsys.readouterr()[bool(status)]

    Image.new("L", (300, 300)).save(blank := tmp_path / "blank.png")
    result = json.loads(call("ann", blank, IMAGES[1], "--json"))
    assert result.keys() == {"score", "threshold", "match", "far", "quality"} and result["match"]
    minutiae = PRINTS.parent / "minutiae/iso/000001_2.iso"
    assert re.fullmatch(r"no match: .* FAR 0.1%; quality unknown and \d+\n", call("bo", minutiae))
    assert "no id 'cy'" in call("cy", FILES[0], status=2)
    assert "the image is blank" in call("ann", blank, status=2)


def test_duplicates_are_warned_of_and_listed_once(copy, caplog, capsys):
    assert copy.enroll(FILES[1], id="ann", check_duplicates=True).duplicates == []
    (found,) = copy.enroll(FILES[3], id="eve", check_duplicates=True).duplicates
    assert (found.id, found.other_id, found.other_name) == ("eve", "ann", "000002_1")
    assert found.score == pytest.approx(GOLDEN["rerank"][3, 2], abs=2e-3)
    assert "000002_2 of the id eve matches 000002_1 of the id ann" in caplog.text
    copy.add(["bare"], fpvit.Template.from_bytes(FILES[5]).embedding)
    assert main(["duplicates", str(copy.path), "--json"]) == 0
    pairs = [sorted([one["id"], one["other_id"]]) for one in json.loads(capsys.readouterr().out)]
    assert sorted(pairs) == [["ann", "eve"], ["bare", "bo"]]


@pytest.mark.slow
def test_a_gallery_moves_to_a_new_model_with_its_ids(copy, tmp_path, monkeypatch):
    out, before = tmp_path / "new.db", copy.path.read_bytes()
    # Another finger has the name of one of Ann's prints, and her other print has a new name.
    wrong, renamed = tmp_path / "000001_1.png", tmp_path / "x.png"
    shutil.copy(IMAGES[5], wrong), shutil.copy(IMAGES[2], renamed)
    first = fpvit.reenroll(copy.path, [wrong, renamed, IMAGES[1], IMAGES[4]], out, NEW_MODEL)
    assert not first and first.moved == 2 and not out.exists()
    assert [(one["id"], one["name"]) for one in first.missing] == [("ann", "000001_1")]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(gallery_upkeep, "entry_of", lambda *_: 1 / 0)
        fpvit.reenroll(copy.path, IMAGES[0], out, NEW_MODEL)
    assert copy.path.read_bytes() == before and not out.exists()
    with pytest.raises(fpvit.InputError, match="was begun with the model"):
        fpvit.reenroll(copy.path, IMAGES[0], out, "v1")

    copy.remove("bo")
    arguments = ["reenroll", copy.path, IMAGES[0], "--model", NEW_MODEL, "--out", out]
    assert main(list(map(str, arguments))) == 0
    moved = fpvit.Gallery(out, NEW_MODEL)
    assert moved.ids() == {"ann": 2} and not list(tmp_path.glob("*.unfinished"))
    best = [result.candidates[0] for result in moved.search([IMAGES[0], IMAGES[2]], threshold=1)]
    assert [(one.name, one.score) for one in best] == [
        (name, pytest.approx(1, abs=1e-5)) for name in ("000001_1", "000002_1")
    ]
    assert main(list(map(str, arguments))) == 2
    short = fpvit.reenroll(copy.path, IMAGES[2], tmp_path / "b.db", NEW_MODEL, allow_missing=True)
    assert short and len(fpvit.Gallery(tmp_path / "b.db")) == len(short.missing) == 1


def test_a_gallery_that_appears_during_a_move_is_not_replaced(copy, tmp_path, monkeypatch):
    out = tmp_path / "new.db"
    monkeypatch.setattr(gallery_upkeep, "_images_of", lambda *_: out.write_text("theirs") and {})
    with pytest.raises(fpvit.InputError, match="was made meanwhile"):
        fpvit.reenroll(copy.path, IMAGES[0], out, "v2", allow_missing=True)
    assert out.read_text() == "theirs"


@pytest.mark.parametrize("id", [b"12", b"49", None, 49.0, True, ("49",), Path("49")], ids=repr)
def test_an_id_of_another_type_erases_and_enrols_nobody(id, tmp_path):
    gallery = fpvit.Gallery(tmp_path / "people.db", "v2")
    gallery.add(["49", 50, "None", "True"], np.eye(4, 1024))
    before = gallery.ids()
    for call in (
        lambda: gallery.remove(id if isinstance(id, bytes) else [id]),
        lambda: gallery.remove(iter([id])),
        lambda: gallery.add([id], np.eye(1, 1024)),
        lambda: gallery.enroll(FILES[0], id=[None] if id is None else id),
        lambda: gallery.verify(id, FILES[0]),
    ):
        with pytest.raises(fpvit.InputError, match="a whole number or a UUID"):
            call()
    assert gallery.ids() == before and gallery.remove(np.int64(50)) == 1


@pytest.mark.parametrize("folder", [".", "elsewhere"])
def test_a_removal_reaches_an_unfinished_move(folder, tmp_path):
    old, other = (fpvit.Gallery(tmp_path / name, "v2", workers=1) for name in ("a.db", "b.db"))
    old.enroll([IMAGES[0], IMAGES[2]], id="ann")
    old.enroll(IMAGES[4], id="bo")
    out, work = tmp_path / folder / "new.db", tmp_path / folder / "new.db.unfinished"
    assert not fpvit.reenroll(old.path, [IMAGES[2], IMAGES[4]], out, "v2", workers=1)
    with gallery_store.transaction(work) as store:
        entry = store.entry(*store.keys_of("bo"))
    traces = b"000003_1", entry.digest, entry.embedding.tobytes()[:32]
    assert all(trace in work.read_bytes() for trace in traces)
    assert old.remove("bo") == 1
    assert not any(trace in work.read_bytes() for trace in traces)

    other.enroll(IMAGES[5], id="ann")
    with pytest.raises(fpvit.InputError, match="was begun from another gallery"):
        fpvit.reenroll(other.path, IMAGES[5], out, "v2")
    assert other.remove("ann") == 1  # That is another Ann.
    assert fpvit.reenroll(old.path, IMAGES[0], out, "v2", workers=1).moved == 2
    assert not list(tmp_path.rglob("*.unfinished"))


def test_a_first_enrolment_from_templates_resumes_in_its_empty_file(tmp_path, monkeypatch):
    monkeypatch.setenv("FPVIT_MODEL", "v1")
    fpvit.load("v2").template(IMAGES[0]).save(template := tmp_path / "ann.fpt")
    (path := tmp_path / "people.db").touch()
    assert main(["enroll", str(path), str(template)]) == 0
    assert fpvit.Gallery(path).search(IMAGES[1])[0].id == "ann"


def test_a_bare_vector_does_not_match_a_print_that_was_enrolled_beside_a_trace(tmp_path):
    clean, other = fpvit.load("v2").template([IMAGES[0], IMAGES[5]])
    rows = other.local.minutiae.copy()
    rows[:5, 3] = ON_TRACE
    traced = dataclasses.replace(other, local=dataclasses.replace(other.local, minutiae=rows))
    gallery = fpvit.Gallery(tmp_path / "people.db", "v2")
    gallery.enroll([clean, traced])
    found, doubted = gallery.search_embeddings([clean.embedding, traced.embedding])
    assert found.id == clean.name and doubted.match is False
    assert doubted.threshold > doubted.candidates[0].score > found.threshold


def test_a_gallery_in_memory_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(fpvit.InputError, match="always a file"):
        fpvit.Gallery(":memory:")


@pytest.mark.slow
def test_the_login_in_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (TESTS.parent / "docs/gallery.md").read_text()
    blocks, names = re.findall(r"```python\n(.*?)```", page, re.DOTALL), {}
    assert sum(block.count("assert ") for block in blocks) >= 5
    for block in blocks:
        exec(block, names)


def test_a_repeated_print_gains_nothing(people):
    once, often = (people.verify("bo", [FILES[0].read_bytes()] * times) for times in (1, 40))
    assert not once and not often
    assert often.far == once.far == 0.001 and often.threshold > once.threshold


def test_minutiae_files_and_other_prints_are_not_verified_together(people):
    points = sorted((TESTS / "released/data/minutiae/xyt").glob("*.xyt"))[0]
    with pytest.raises(fpvit.InputError, match="and not both"):
        people.verify("bo", [FILES[5], points])


def test_a_gallery_that_was_cut_to_nothing_is_not_searched(tmp_path, capsys):
    (tmp_path / "people.db").touch()
    assert main(["search", str(tmp_path / "people.db"), str(FILES[0])]) == 2
    assert "the file is empty" in capsys.readouterr().err


def test_a_card_stands_for_itself_beside_one_of_its_templates(tmp_path):
    grey = np.asarray(Image.open(IMAGES[0]))
    (tmp_path / "card.an2").write_bytes(transaction(type_14(grey, 1, 1), type_14(grey, 2, 2)))
    shutil.copy(FILES[0], tmp_path / "card#right-thumb.fpt")
    names = [source.name for source in each_source(tmp_path, any_kind=True)]
    assert names == ["card#right-thumb", "card#right-index"]
