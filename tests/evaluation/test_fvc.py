"""Tests the table of the FVC sets, on trees that have the names of the Handbook's download."""

import itertools
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import fpvit
from fpvit.evaluation.fvc import sets_of
from tests.evaluation.reference import assert_figures
from tests.evaluation.test_evaluate import fvc_pairs_of, judged, matcher, read_csv
from tests.support import run_command


def names_in(folder, fingers, impressions=8):
    return [f"{folder}/{f}_{i}" for f in fingers for i in range(1, impressions + 1)]


SETS = {
    "FVC2000 DB1 B": names_in("ESM/FVC2000/Dbs/Db1_b", range(101, 111), 3),
    "FVC2000 DB2 B": names_in("ESM/FVC2000/Dbs/Db2_b", range(101, 111), 3),
    "FVC2002 DB1 A": names_in("ESM/FVC2002/Dbs/Db1_a", range(1, 21)),
    "FVC2004 DB2 A": names_in("ESM/FVC2004/Dbs/DB2_A", range(1, 101)),
}


@pytest.fixture
def download(tmp_path, monkeypatch):
    """Returns the scores of a matcher on all.zip, whose files hold no images."""
    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile("all.zip", "w") as archive:
        for name in itertools.chain(*SETS.values()):
            archive.writestr(f"{name}.tif", name)
    return matcher("nbis.csv", 4, [pair for own in SETS.values() for pair in fvc_pairs_of(own)])


def test_each_set_has_a_row_and_only_a_whole_one_has_published_figures(download, undrawn):
    line = "evaluate all.zip --scores nbis.csv --protocol fvc --out report"
    status, shown = run_command(*line.split())
    system = json.loads(Path("report/metrics.json").read_text())["systems"]["nbis"]
    assert status == 0 and list(system["by_fvc_set"]) == list(SETS)
    assert system["genuine_pairs"] + system["impostor_pairs"] == len(download)
    rows = read_csv("report/tables/fvc_sets.csv")
    for row, (title, names) in zip(rows, SETS.items(), strict=True):
        assert row["Set"] == title and title in shown
        if len(names) < 800:
            assert_figures(system["by_fvc_set"][title], judged(download, fvc_pairs_of(names)))
    assert (row["Genuine pairs"], row["Impostor pairs"]) == ("2800", "4950")

    (beside,) = read_csv("report/tables/published.csv")
    assert (beside["Set"], beside["EER"]) == ("FVC2004 DB2 A", row["EER"])
    assert {key[:-2]: float(value) for key, value in beside.items() if key[-1] == "†"} == {
        "Best entrant EER": 0.0158,
        "VeriFinger 12.0 FMR1000": 0.0221,
        "AFR-Net FMR1000": 0.0064,
        "LDRF FMR1000": 0.0171,
    }
    for text in (
        shown,
        *(Path(f"report/{f}").read_text() for f in ("report.html", "tables/published.md")),
    ):
        assert "second-hand" in text and "arXiv:2311.18576v2" in text
    assert "2.210%" in str(fpvit.tabulate("report"))


def test_a_set_alone_has_the_figures_of_its_row_until_a_label_changes(download, undrawn):
    def evaluated(data, scores, **more):
        return fpvit.evaluate(data, scores=scores, out="report", **more)["systems"][scores[:-4]]

    row = evaluated("all.zip", "nbis.csv", protocol="fvc")["by_fvc_set"]["FVC2004 DB2 A"]
    shutil.unpack_archive("all.zip")
    folder = "ESM/FVC2004/Dbs/DB2_A"
    lines = Path("nbis.csv").read_text().splitlines()
    own = [line.replace(f"{folder}/", "") for line in lines if folder in line]
    Path("one.csv").write_text("\n".join([lines[0], *own]))
    shutil.rmtree("report")
    alone = evaluated(folder, "one.csv", protocol="fvc")
    assert alone["by_fvc_set"]["FVC2004 DB2 A"]["published"] == row["published"]
    for key in ("eer", "fmr1000"):
        assert np.allclose(
            [alone[key], *alone["intervals"][key]], [row[key], *row["intervals"][key]]
        )

    Path("errata.csv").write_text("name,finger\n1_8,exclude\n")
    Path("one.csv").write_text("\n".join([lines[0], *(x for x in own if ",1_8," not in x)]))
    options = fpvit.ListingOptions(errata="errata.csv")
    for more in ({"protocol": "fvc", "options": options}, {"options": options}):
        evaluated(folder, "one.csv", **more)
        assert not Path("report/tables/published.csv").exists()


@pytest.mark.parametrize(
    ("root", "names", "sets"),
    [
        ("/x/fvc2002/dbs", ["db1_a/1_1", "DB1_B/101_1"], ["FVC2002 DB1 A", "FVC2002 DB1 B"]),
        ("/x/FVC2004/DB3_B.zip", ["101_1"], ["FVC2004 DB3 B"]),
        ("/x/FVC2000_DB1_B", ["101/1", "102/1"], ["FVC2000 DB1 B"] * 2),
        ("/x", ["Db1_a/1_1", "Db2_a/1_1", "mine/1_1"], ["Db1_a", "Db2_a", "other prints"]),
        ("/x", ["a/FVC2002_DB1/1_1", "b/FVC2002_DB1/1_1"], ["a/FVC2002_DB1", "b/FVC2002_DB1"]),
        ("/x/fvc2002_db2_experiments", ["db1/1_1", "db2/1_2"], []),
    ],
)
def test_folders_name_the_sets(root, names, sets):
    assert sets_of(root, names) == sets
