import contextlib
import json
import sqlite3
import sys

import numpy as np
import pytest

import fpvit
from fpvit.cli.main import main
from fpvit.inference import gallery_search
from fpvit.inference.gallery_search import Ranker
from fpvit.inference.gallery_store import transaction
from fpvit.matching.sketches import sketches_of
from tests.benchmarks import large_gallery
from tests.rounding import rounding_bound

RNG = np.random.default_rng(0)


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


# As real embeddings do, these lie mostly along a hundred directions or so.
VECTORS = unit(RNG.normal(size=(3040, 1024)) / np.sqrt(np.arange(10, 1034)) ** 1.5)
VECTORS, STRANGERS = VECTORS[:3000], VECTORS[3000:]
IDS = np.array([f"id {number // 2}" for number in range(3000)], object)


@pytest.fixture
def gallery(tmp_path, monkeypatch):
    monkeypatch.setattr(gallery_search, "SKETCHED_FROM", 1)
    made = fpvit.Gallery(tmp_path / "g.db", "v2")
    for part in np.split(np.arange(3000), [1, 1023, 1024, 2500]):
        made.add(IDS[part], VECTORS[part])
    return made


def best_of(probe, there=slice(None)):
    return list(dict.fromkeys(IDS[there][np.argsort(-(VECTORS[there] @ probe), kind="stable")]))


def listed(gallery, probes, **options):
    results = gallery.search_embeddings(probes, top=5, threshold=0.9, **options)
    return [[one.id for one in result.candidates] for result in results]


def stored_sketches(gallery):
    with transaction(gallery.path) as store:
        rows = [block.rows() for _, block in store.sketches.blocks()]
    return [np.concatenate(part) for part in zip(*rows, strict=True)]


def change(gallery, statement):
    with contextlib.closing(sqlite3.connect(gallery.path)) as link, link:
        return link.execute(statement).fetchone()


@pytest.mark.parametrize("resident", [0, 10**6])
def test_sketches_find_the_best_id_and_most_others_through_changes(resident, gallery, monkeypatch):
    monkeypatch.setattr(gallery_search, "RESIDENT_SKETCHES", resident)
    monkeypatch.setattr(gallery_search, "_best_keys_on_host", None)
    probes, there = np.vstack([STRANGERS, unit(VECTORS[:9] + STRANGERS[:9])]), np.ones(3000, bool)
    for gone in (None, "id 0", "id 511"):
        if gone:
            assert gallery.remove(gone) == 2
            there &= gone != IDS
        expected = [best_of(probe, there)[:5] for probe in probes]
        found = listed(gallery, probes)
        assert found == listed(gallery, probes)
        assert [ids[0] for ids in found] == [ids[0] for ids in expected]
        assert np.mean([len({*a} & {*b}) for a, b in zip(found, expected, strict=True)]) > 4.9
    (result,) = gallery.search_embeddings(probes[0], threshold=0.9)
    exact = [(VECTORS[one.id == IDS] @ probes[0]).max() for one in result.candidates]
    assert [one.score for one in result.candidates] == pytest.approx(
        exact, abs=rounding_bound(1024)
    )


def test_an_exact_search_does_not_use_the_sketches(gallery, prints, monkeypatch, capsys):
    monkeypatch.setattr(Ranker, "_by_sketches", None)
    assert listed(gallery, STRANGERS, exact=True) == [best_of(one)[:5] for one in STRANGERS]
    line = ["search", str(gallery.path), str(prints / "000001_1.png"), "--exact", "--json"]
    assert main(line) == 0 and len(json.loads(capsys.readouterr().out)[0]["candidates"]) == 5


def test_near_ties_and_a_crowded_id_get_a_full_scan(gallery):
    """The sketches cannot tell these 600 entries apart, and no shortlist holds them all."""
    crowd = unit(STRANGERS[0] + 0.05 * unit(np.random.default_rng(1).normal(size=(600, 1024))))
    gallery.add([f"crowd {number}" for number in range(600)], crowd)
    gallery.add(["one id"] * 600, -crowd)
    tied, crowded = listed(gallery, [STRANGERS[0], -STRANGERS[0]])
    assert tied == [f"crowd {number}" for number in np.argsort(-(crowd @ STRANGERS[0]))[:5]]
    assert crowded == ["one id", *best_of(-STRANGERS[0])[:4]]


def test_a_gallery_smaller_than_a_shortlist_lists_all_its_ids(tmp_path, monkeypatch):
    monkeypatch.setattr(gallery_search, "SKETCHED_FROM", 1)
    gallery = fpvit.Gallery(tmp_path / "g.db", "v2")
    gallery.add(IDS[:5], VECTORS[:5])
    assert listed(gallery, STRANGERS[0]) == [best_of(STRANGERS[0], slice(5))]
    gallery.remove(set(IDS[:5]))
    assert listed(gallery, STRANGERS[0]) == [[]]


def test_removing_a_print_erases_its_sketch_and_a_new_print_may_take_its_key(gallery):
    gallery.remove(["id 3", "id 1499"])
    gallery.add(["new"], STRANGERS[:1])
    sketches, keys = stored_sketches(gallery)
    kept = np.setdiff1d(np.arange(2998), [6, 7])
    np.testing.assert_array_equal(keys, [*kept + 1, 2999])
    np.testing.assert_array_equal(sketches, sketches_of(np.vstack([VECTORS[kept], STRANGERS[:1]])))
    assert fpvit.check(gallery.path)


def test_a_gallery_without_sketches_is_searched_and_gets_them_at_its_next_enrolment(gallery):
    assert change(gallery, "PRAGMA user_version") == (3,)  # An older fpvit must not write to it.
    change(gallery, "DROP TABLE codes")
    change(gallery, "PRAGMA user_version = 2")
    assert listed(gallery, STRANGERS[:3]) == [best_of(one)[:5] for one in STRANGERS[:3]]
    gallery.add(["new"], STRANGERS[:1])
    expected = sketches_of(np.vstack([VECTORS, STRANGERS[:1]]))
    np.testing.assert_array_equal(stored_sketches(gallery)[0], expected)


def test_damage_elsewhere_stops_neither_a_removal_nor_an_enrolment(gallery, caplog):
    change(gallery, "UPDATE codes SET checksum = 0")
    assert gallery.remove("id 3") == 2 and "without sketches" in caplog.text
    assert change(gallery, "PRAGMA user_version") == (2,) and fpvit.check(gallery.path)
    change(gallery, "UPDATE prints SET embedding = zeroblob(4096) WHERE id = 'id 900'")
    assert gallery.add(["new"], STRANGERS[:1]).added == 1
    gallery.remove("id 900")
    gallery.add(["newer"], STRANGERS[1:2])
    assert len(stored_sketches(gallery)[1]) == len(gallery) == 2998


def test_the_many_prints_of_a_mate_do_not_crowd_out_the_other_ids(gallery):
    for number, probe in enumerate(STRANGERS[:10]):
        gallery.add([f"mate {number}"] * 80, unit(probe + 0.3 * VECTORS[:80]))
    found, exact = listed(gallery, STRANGERS[:10]), listed(gallery, STRANGERS[:10], exact=True)
    assert np.mean(np.equal(found, exact)) > 0.95


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM codes WHERE number = 1",
        "UPDATE codes SET content = zeroblob(length(content)) WHERE number = 1",
        "UPDATE codes SET content = NULL IS NULL WHERE number = 1",
        "UPDATE codes SET number = 7 WHERE number = 1",
    ],
)
def test_damaged_sketches_stop_a_search_and_a_copy_has_sound_ones(damage, gallery, tmp_path):
    change(gallery, damage)
    with pytest.raises(fpvit.InputError, match="damaged"):
        listed(gallery, STRANGERS[0])
    old, new = fpvit.check(gallery.path, save_to=tmp_path / "new.db").findings
    assert "sketches" in old.detail and "3,000 of 3,000" in old.detail
    assert (old.state, new.state) == ("damaged", "intact")
    assert listed(fpvit.Gallery(tmp_path / "new.db"), VECTORS[1500])[0][0] == "id 750"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_real_probes_find_their_best_entry_among_distractors_that_are_like_them(
    real_data, tmp_path
):
    result = large_gallery.measure(gallery_search.SKETCHED_FROM, tmp_path)
    assert np.greater_equal(result["distractors"], np.array(result["real_impostors"]) - 0.01).all()
    assert result["same_best"] >= 0.999 * result["probes"] > 1000
    assert result["best_is_a_distractor"] > 20
    assert result["later"]["peak_mib"] - result["idle_mib"] < 40  # The embeddings take 195.
