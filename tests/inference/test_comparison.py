import csv
import json
import shutil

import numpy as np
import pytest

import fpvit
from fpvit.cli.main import main
from fpvit.inference.model import load_model
from tests.rounding import assert_same_but_for_rounding
from tests.support import save

MODES = {
    "embedding": {"rerank": False},
    "rerank": {"rerank": True},
    "minutiae": {"minutiae_only": True},
}


@pytest.fixture(scope="module")
def few(prints, grey, tmp_path_factory):
    """Three fingers, and a blank image under the name of a fourth."""
    folder = tmp_path_factory.mktemp("few")
    for file in sorted(prints.glob("*.png"))[:9]:
        shutil.copy(file, folder)
    save(0 * grey, folder / "000002_9.png")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_score_compare_and_evaluate_agree(mode, few, tmp_path):
    scored = fpvit.score(few, **MODES[mode])
    scored.save(tmp_path / "file.csv")
    with (tmp_path / "file.csv").open() as file:
        rows = {(r["probe"], r["gallery"]): float(r["score"]) for r in csv.DictReader(file)}
    assert len(rows) == 45
    assert sum(score == -np.inf for score in rows.values()) == 9
    assert rows["000001_1", "000002_9"] == -np.inf

    for other, same in (("000001_2", True), ("000003_1", False)):
        result = fpvit.compare(few / f"{other}.png", few / "000001_1.png", **MODES[mode])
        assert result.score == pytest.approx(rows["000001_1", other], abs=1e-4)
        assert result.threshold == load_model(None).calibration.thresholds[mode]["0.001"]
        assert result.match is bool(result) is same

    metrics = fpvit.evaluate(
        few,
        models="latest",
        scores=tmp_path / "file.csv",
        out=tmp_path,
        save_matrix=True,
        **MODES[mode],
    )
    (name, ours), (_, theirs) = metrics["systems"].items()
    assert (ours["scoring"], list(ours["failed"])) == (mode, ["000002_9"])
    for key in ("eer", "tar_at_far", "search", "genuine_pairs", "impostor_pairs"):
        assert ours[key] == theirs[key]
    assert_same_but_for_rounding(
        np.load(tmp_path / f"matrices/{name}.npy"), scored.scores, terms=64**2
    )


@pytest.mark.slow
def test_the_reranked_score_mixes_the_other_two(few):
    files = sorted(few.glob("*_[12].png"))
    plain, mixed, alone = (fpvit.score(files, **options).scores for options in MODES.values())
    vectors, share = fpvit.embed(files).embeddings, load_model(None).calibration.cosine_share
    assert_same_but_for_rounding(plain, vectors @ vectors.T, terms=1024)
    assert_same_but_for_rounding(mixed, share * plain + (1 - share) * alone, terms=64**2)


def test_names_stay_text_in_a_spreadsheet_and_come_back(prints, tmp_path):
    names = ["=1+1_1", "=1+1_2", '@a,"b"_1', " c_1"]
    for name, file in zip(names, sorted(prints.glob("*.png")), strict=False):
        shutil.copy(file, tmp_path / f"{name}.png")
    fpvit.score(tmp_path).save(tmp_path / "s.csv")
    with (tmp_path / "s.csv").open() as file:
        assert {row["probe"][:2] for row in csv.DictReader(file)} == {"./"}
    system = fpvit.evaluate(tmp_path, scores=tmp_path / "s.csv", out=tmp_path / "out")["systems"][
        "s"
    ]
    assert (system["genuine_pairs"], system["impostor_pairs"], system["failed"]) == (1, 5, {})


def test_compare_on_the_command_line(few, run, capsys):
    image, blank = str(few / "000001_1.png"), str(few / "000002_9.png")
    assert main(["compare", image, image, "--json", "--no-rerank", "--far", "1e-2"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["score"], result["match"], result["far"]) == (pytest.approx(1), True, 0.01)
    assert main(["compare", image, image, "--json", "--model", str(run)]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["match"] is None
    assert "fpvit calibrate" in err
    assert main(["compare", blank, blank]) == 2
    assert "000002_9.png: the image is blank" in capsys.readouterr().err


def test_too_many_prints_are_refused_at_once(prints, monkeypatch, tmp_path):
    monkeypatch.setattr("fpvit.inference.scoring.MAX_PRINTS", 47)
    with pytest.raises(fpvit.InputError, match="48 prints"):
        fpvit.score(prints)
    with pytest.raises(fpvit.InputError, match="48 prints"):
        fpvit.evaluate(prints, rerank=True, out=tmp_path)


def test_two_images_never_share_one_minutiae_file(grey, tmp_path):
    first, second = (save(grey, tmp_path / owner / "1.png") for owner in "ab")
    fpvit.write_minutiae(first, tmp_path / "a")
    with pytest.raises(fpvit.InputError, match="Both images would get"):
        fpvit.compare(first, second, minutiae=tmp_path / "a", minutiae_format="xyt")
