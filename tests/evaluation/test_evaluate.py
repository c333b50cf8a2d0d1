"""Tests `evaluate` and `tabulate` from the files that a user gives to the files that they get."""

import base64
import csv
import hashlib
import io
import itertools
import json
import shlex
import shutil
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import fpvit
from fpvit import plots
from fpvit.base.native.library import has_kernels
from fpvit.cli.main import main
from fpvit.evaluation.tables import Table
from fpvit.inference.model import load_model
from tests.evaluation.reference import assert_figures, ranks
from tests.support import SMALL_CANVAS, changed_copy

NAMES = [
    f"{person}_{finger}_{take}" for person in range(6) for finger in (1, 2) for take in (1, 2, 3)
]
PAIRS = list(itertools.combinations(NAMES, 2))


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_csv(path, *rows):
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def finger_of(name):
    return name.rpartition("_")[0]


def folder_of(path, names):
    """Score files need only the names of the prints, so these files hold no images."""
    Path(path).mkdir()
    for name in names:
        Path(path, f"{name}.png").write_text(f"{path}/{name}")
    return path


def matcher(path, margin, pairs=PAIRS):
    """Writes a score file, and returns its scores by pair."""
    noise = np.random.default_rng(0).normal(size=len(pairs))
    scores = {
        (a, b): round(100 * (error + margin * (finger_of(a) == finger_of(b))))
        for (a, b), error in zip(pairs, noise.tolist(), strict=True)
    }
    write_csv(path, ("probe", "gallery", "score"), *((*pair, s) for pair, s in scores.items()))
    return scores


def judged(scores, pairs):
    return [(scores[a, b], finger_of(a) == finger_of(b)) for a, b in pairs]


def fvc_pairs_of(names):
    every = itertools.combinations(names, 2)
    return [(a, b) for a, b in every if finger_of(a) == finger_of(b) or a[-1] == b[-1] == "1"]


@pytest.mark.parametrize("has_data", [True, False])
@pytest.mark.parametrize("protocol", ["fvc", "pairs"])
def test_imported_scores_under_a_protocol(protocol, has_data, undrawn):
    scores, data = matcher("nbis.csv", 2), folder_of("prints", NAMES) if has_data else None
    pairs, chosen = fvc_pairs_of(NAMES), {"protocol": "FVC"}
    if protocol == "pairs":
        pairs = [pair for pair in PAIRS[::3] if NAMES[0] not in pair]
        chosen = {"pairs": write_csv("pairs.csv", *((f"{b}.png", a) for a, b in pairs))}
    metrics = fpvit.evaluate(data, scores="nbis.csv", out="report", **chosen)
    entry = metrics["systems"]["nbis"]
    assert_figures(entry, judged(scores, pairs))
    assert metrics["protocol"] == protocol
    assert entry["resampled"] == ("subjects" if has_data else "fingers")
    if has_data:
        kin = [(a, b) for a, b in pairs if a[0] == b[0]]
        assert_figures(entry["same_person"], judged(scores, kin))


def test_imported_scores_against_a_gallery_with_distractors(undrawn):
    """The two sets reuse their names, so the columns tell which print is meant."""
    enrolled = [name for name in NAMES if name[-1] != "3"] + [f"9_{n}_1" for n in range(5)]
    pairs = list(itertools.product(NAMES, enrolled))
    scores = matcher("nbis.csv", 2, pairs)
    sides = folder_of("glass", NAMES), folder_of("ink", enrolled)
    metrics = fpvit.evaluate(sides[0], gallery=sides[1], scores="nbis.csv", out="report")
    entry = metrics["systems"]["nbis"]
    assert_figures(entry, judged(scores, pairs))
    assert [one["sensors"] for one in entry["by_sensor_pair"]] == [["glass", "ink"]]
    matrix = np.reshape([*scores.values()], (len(NAMES), -1))
    found = ranks(matrix, map(finger_of, NAMES), [*map(finger_of, enrolled)])
    assert entry["search"]["cmc"]["2"] == pytest.approx(np.mean(found <= 2))
    assert (metrics["gallery"]["prints"], metrics["gallery"]["fingers"]) == (29, 17)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--protocol fcv", "fvc"),
        ("--protocol fvc --pairs pairs.csv", "Leave out --pairs and --gallery"),
        ("--pairs pairs.csv", "pairs.csv has 1 genuine and 0 impostor pairs"),
        ("--pairs typo.csv", "typo.csv, line 3: '0_1_7' is not a print of prints"),
        ("--gallery prints", "each probe would find itself"),
        ("--gallery others", "No finger of DATA, such as '0_1', is in the gallery"),
        ("--protocol fvc --scores few.csv", "few.csv: 1 pair(s) of the protocol have no score"),
    ],
)
def test_a_mistake_gives_a_message_and_status_2(flags, message, capsys):
    folder_of("prints", NAMES), folder_of("others", ["a_1", "b_1"])
    matcher("nbis.csv", 2), matcher("few.csv", 2, PAIRS[1:])
    write_csv("pairs.csv", PAIRS[0])
    write_csv("typo.csv", ("probe", "gallery"), PAIRS[0], ("0_1_1", "0_1_7"))
    assert main(f"evaluate prints --scores nbis.csv --out report {flags}".split()) == 2
    assert message in capsys.readouterr().err
    assert not Path("report/metrics.json").exists()


def test_the_files_for_a_paper_hold_the_figures_and_their_origin(capsys, request):
    scores = matcher("=weak_1%.csv", 1)
    matcher("strong.csv", 3)
    line = ["evaluate", folder_of("my prints", NAMES), "--protocol", "fvc", "--out", "report"]
    assert main([*line, "--scores", "=weak_1%.csv", "--scores", "strong.csv"]) == 0
    assert "System EER FMR100 FMR1000 ZeroFMR" in " ".join(capsys.readouterr().out.split())
    metrics = json.loads(Path("report/metrics.json").read_text())
    weak, strong = metrics["systems"].values()
    (gap,) = metrics["differences"]
    assert gap["eer"] == pytest.approx(weak["eer"] - strong["eer"])
    assert gap["intervals"]["eer"][0] > 0
    assert "EER" in read_csv("report/tables/differences.csv")[0]["Clear differences"]

    row, rates = read_csv("report/tables/results.csv")[0], [weak["eer"], *weak["intervals"]["eer"]]
    assert row["System"] == "'=weak_1%"
    assert [float(row[f"EER{end}"]) for end in ("", " low", " high")] == rates
    shown = "{:.2f} [{:.2f}, {:.2f}]".format(*np.multiply(100, rates))
    markdown, latex = (Path(f"report/tables/results.{f}").read_text() for f in ("md", "tex"))
    assert f"| =weak_1% | {shown} | n/a |" in markdown.replace("\\", "")
    assert rf"=weak\_1\% & {shown} & n/a" in latex.replace("{[}", "[")
    assert Path("report/plots/det.pdf").read_bytes().startswith(b"%PDF")
    assert ElementTree.parse("report/plots/det.svg").getroot().tag.endswith("svg")
    values, genuine = map(np.array, zip(*judged(scores, fvc_pairs_of(NAMES)), strict=True))
    points = [row for row in read_csv("report/curves/det.csv") if "weak" in row["system"]]
    assert len(points) > 10
    for point in points:
        accepted = values >= float(point["threshold"] or "inf")
        assert float(point["far"]) == pytest.approx(accepted[~genuine].mean())
        assert float(point["frr"]) == pytest.approx(1 - accepted[genuine].mean())

    origin, page = metrics["provenance"], Path("report/report.html").read_text()
    digest = hashlib.sha256(Path("strong.csv").read_bytes()).hexdigest()
    assert origin["systems"]["strong"]["sha256"] == digest
    for fact in (digest, metrics["data"]["identity"], f"numpy {np.__version__}", "--protocol fvc"):
        assert fact in page
    request.getfixturevalue("undrawn")
    assert main(shlex.split(origin["command"])[1:]) == 0
    assert json.loads(Path("report/metrics.json").read_text()) == metrics


@pytest.mark.parametrize("protocol", ["all", "fvc"])
def test_fused_files_have_the_figures_of_the_mean_of_their_normalised_scores(protocol, undrawn):
    pairs, data = PAIRS if protocol == "all" else fvc_pairs_of(NAMES), folder_of("prints", NAMES)
    files = matcher("a.csv", 1), matcher("b.csv", 2, PAIRS[::-1])
    fused = sum(stats.zscore([scores[pair] for pair in pairs]) for scores in files)
    found = fpvit.evaluate(data, scores=["a.csv", "b.csv"], fuse=True, protocol=protocol, out="out")
    assert_figures(found["systems"]["a + b"], judged(dict(zip(pairs, fused, strict=True)), pairs))


def test_a_fusion_is_fitted_on_other_files_and_needs_every_pair(undrawn):
    matcher("a.csv", 1), matcher("b.csv", 2, PAIRS[::-1]), matcher("few.csv", 2, PAIRS[1:])
    others = [shutil.copy(f"{name}.csv", f"{name}_other.csv") for name in "ab"]
    found = fpvit.evaluate(scores=["a.csv", "b.csv"], fuse=True, fit_scores=others, out="out")
    note = found["systems"]["a + b"]["notes"][0]
    assert float(note.split()[-1].rstrip(".")) > 0.55, "the better matcher counts for more"
    with pytest.raises(fpvit.InputError, match=r"few\.csv: 1 pair"):
        fpvit.evaluate(scores=["a.csv", "few.csv"], fuse=True, out="few")
    with pytest.raises(fpvit.InputError, match="fitted on other fingers"):
        fpvit.evaluate(scores=others, fuse=True, fit_scores=others, out="out")


def test_a_far_that_allows_fewer_than_ten_false_accepts_is_marked(undrawn, capsys):
    matcher("nbis.csv", 2)
    assert main(["evaluate", "--scores", "nbis.csv", "--out", "report"]) == 0
    (row,) = read_csv("report/tables/results.csv")
    assert row["Impostor pairs"] == "594"
    assert row["Too few pairs for"] == "TAR at FAR 1%"
    shown = capsys.readouterr().out
    assert f"*{float(row['TAR at FAR 1%']):.3%}" in shown
    assert f" {float(row['TAR at FAR 10%']):.3%}" in shown


def test_tabulate_pairs_only_the_reports_of_the_same_prints(undrawn, capsys):
    matcher("weak.csv", 1), matcher("strong.csv", 3)
    data = folder_of("prints", NAMES)
    both = fpvit.evaluate(data, scores=["weak.csv", "strong.csv"], out="both")
    for name in ("weak", "strong"):
        fpvit.evaluate(data, scores=f"{name}.csv", out=name)
    fpvit.evaluate(folder_of("others", NAMES), scores="weak.csv", out="elsewhere")
    table = fpvit.tabulate(["weak", "strong/metrics.json", "elsewhere"])
    (gap,), (expected,) = table.metrics["differences"], both["differences"]
    assert gap["systems"] == ["weak", "strong"]
    assert gap["intervals"]["eer"] == pytest.approx(expected["intervals"]["eer"], abs=1e-4)
    assert len(table.plot().axes[0].lines) == 3

    assert main(["tabulate", "weak", "elsewhere", "--out", "table"]) == 0
    assert "evaluated on prints others" in " ".join(capsys.readouterr().out.split())
    systems = [row["System"] for row in read_csv("table/tables/results.csv")]
    assert systems == ["weak", "elsewhere: weak"]
    for wrong in (["prints"], ["weak", "--out", "strong"]):
        assert main(["tabulate", *wrong]) == 2
    shutil.copy("strong/curves.json", "weak")
    with pytest.raises(fpvit.InputError, match=r"curves\.json"):
        fpvit.tabulate("weak")


def test_tabulate_takes_a_report_of_the_first_release():
    file = next(Path(__file__).parents[1].glob("released/data/**/metrics.json"))
    (stored,) = json.loads(file.read_text())["systems"].values()
    table = fpvit.tabulate(file)
    assert f"{stored['eer']:.3%}" in str(table)
    assert len(table.plot().axes[0].lines) == 1


def test_the_list_of_suspects_mends_the_labels_as_errata(prints, undrawn):
    folder, stems = shutil.copytree(prints, Path("prints")), ["000001_1", "000002_3"]
    for stem, other in (stems, stems[::-1]):
        shutil.copy(prints / f"{other}.png", folder / f"{stem}.png")
    shutil.copy(prints / "000005_1.png", folder / "000005_4.png")
    pairs = list(itertools.combinations(sorted(file.stem for file in folder.glob("*.png")), 2))
    filed_as = dict([stems, stems[::-1]])
    rows = [
        (filed_as.get(a, a), filed_as.get(b, b), score)
        for (a, b), score in matcher("true.csv", 12, pairs).items()
    ]
    write_csv("nbis.csv", ("probe", "gallery", "score"), *rows)
    metrics = fpvit.evaluate(folder, scores="nbis.csv", out="report")
    assert metrics["systems"]["nbis"]["eer"] > 0
    assert {row["name"]: row["finger"] for row in read_csv("report/suspects.csv")} == {
        "000001_1": "000002",
        "000002_3": "000001",
        "000005_4": "exclude",
    }
    assert Path("report/suspects.html").read_text().count("<img") == 3 + 3 + 2

    write_csv("nbis.csv", ("probe", "gallery", "score"), *(r for r in rows if "000005_4" not in r))
    options = fpvit.ListingOptions(errata=shutil.copy("report/suspects.csv", "errata.csv"))
    mended = fpvit.evaluate(folder, scores="nbis.csv", options=options, out="report")
    assert (mended["systems"]["nbis"]["eer"], mended["suspects"]) == (0, [])
    assert not list(Path("report").glob("suspects.*"))


@pytest.fixture(scope="module")
def explored(shards, run):
    return fpvit.explore(shards.path, run)


def saved_scores(report):
    rows = read_csv(f"{report}/scores/run.csv")
    return {(row["probe"], row["gallery"]): float(row["score"]) for row in rows}


@pytest.mark.parametrize("bits", [False, True])
def test_a_model_under_the_fvc_protocol(bits, explored, shards, run, undrawn):
    line = ["evaluate", shards.path, "--model", run, "--protocol", "fvc", "--out", "report"]
    assert main([*map(str, line), "--save-matrix", *["--bits"] * bits]) == 0
    metrics, scores = json.loads(Path("report/metrics.json").read_text()), saved_scores("report")
    vectors = explored.embeddings
    if bits:
        vectors = np.where(vectors > 0, 1, -1).astype(np.float32) * vectors.shape[1] ** -0.5
    vector_of, pairs = dict(zip(explored.names, vectors, strict=True)), fvc_pairs_of(explored.names)
    expected = {(a, b): vector_of[a] @ vector_of[b] for a, b in pairs}
    assert scores == pytest.approx(expected, abs=1e-5)
    assert_figures(metrics["systems"]["run"], judged(scores, pairs))
    assert metrics["provenance"]["systems"]["run"]["sha256"] == load_model(run).identity.digest
    assert metrics["data"]["identity"] == shards.identity
    assert len(read_csv("report/curves/discard.csv")) > 10


def test_a_model_is_known_to_have_seen_its_training_prints(explored, run, caplog):
    seen = explored.metrics()["training_overlap"]
    held_out = fpvit.explore(model=run)
    assert set(seen["subjects"]) == set(explored.fingers) - set(held_out.fingers)
    assert seen["images"] == 36
    assert held_out.metrics()["training_overlap"] is None
    assert "was trained on" not in caplog.text
    assert plots.plot_discard({"run": explored}).axes[0].lines[0].get_xdata()[0] == 0


def test_tabulate_names_the_keys_in_which_runs_differ(run, shards, undrawn):
    shutil.copytree(run, "other", ignore=shutil.ignore_patterns("checkpoints", "model"))
    training = load_model(run).training | {"step": 3}
    changed_copy(run, Path("other/model"), nudge=0.5, training=training)
    table = fpvit.tabulate([run, "other"], "table")
    assert read_csv("table/tables/configs.csv") == [{"Key": "step", "run": "6", "other": "3"}]
    own = table.metrics["systems"]["run"]["eer"]
    assert own == pytest.approx(load_model(run).training["validation_eer"])
    assert len(table.metrics["differences"]) == 1
    assert "Config keys that differ" in table._repr_html_()


@pytest.mark.slow
def test_listed_pairs_are_matched_by_the_c_kernel(shards, undrawn, monkeypatch):
    if not has_kernels():
        pytest.skip("needs the C kernels")
    monkeypatch.setattr("fpvit.matching.local_on_devices.match", None)
    monkeypatch.setattr("fpvit.matching.matcher.match_in_numpy", None)
    found = fpvit.evaluate(shards.path, out="report", protocol="fvc", minutiae_only=True)
    assert found["systems"]["local matcher"]["eer"] < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("scoring", [{}, {"rerank": True}])
def test_a_model_against_a_gallery_and_on_a_list(scoring, prints, run, undrawn, caplog):
    """The probes are images, of which one is broken, and the gallery is shards."""
    files = sorted(prints.glob("*.png"))[:12]
    for file in files:
        Path(side := "ink" if file.stem.endswith("1") else "probes").mkdir(exist_ok=True)
        shutil.copy(file, side)
    Path("probes/000001_3.png").write_text("broken")
    gallery = fpvit.prepare("ink", "gallery", canvas=SMALL_CANVAS, workers=1).path
    every = fpvit.score(files, run, workers=1, **scoring)
    score_of = {
        (a, b): -np.inf if a == "000001_3" else every.scores[row, column]
        for (row, a), (column, b) in itertools.product(enumerate(every.names), repeat=2)
        if b.endswith("1") and not a.endswith("1")
    }
    listed = list(score_of)[::3]
    for pairs, chosen in ((score_of, None), (listed, write_csv("pairs.csv", *listed))):
        more = scoring | {"gallery": gallery, "pairs": chosen, "save_matrix": True, "workers": 1}
        entry = fpvit.evaluate("probes", models=run, out="report", **more)["systems"]["run"]
        scores = saved_scores("report")
        assert scores == pytest.approx({pair: score_of[pair] for pair in pairs}, abs=1e-3)
        assert_figures(entry, judged(scores, pairs))
        assert list(entry["failed"]) == ["000001_3"]
    assert "of these images (as prints), so its figures may be too good" in caplog.text


@pytest.mark.slow
def test_a_folder_its_shards_and_its_saved_scores_evaluate_alike(prints, run, tmp_path, undrawn):
    folder = shutil.copytree(prints, tmp_path / "prints")
    (folder / "000003_2.png").write_bytes(b"broken")
    shards = fpvit.prepare(folder, tmp_path / "shards", canvas=SMALL_CANVAS)
    direct = fpvit.evaluate(folder, models=run, out=tmp_path / "a", save_matrix=True)
    assert direct == json.loads((tmp_path / "a/metrics.json").read_text())
    system = direct["systems"]["run"]
    assert (system["genuine_pairs"], system["impostor_pairs"]) == (48, 1080)
    assert list(system["failed"]) == ["000003_2"]

    matrix = np.load(tmp_path / "a/matrices/run.npy")
    names = json.loads((tmp_path / "a/matrices/prints.json").read_text())["names"]
    assert np.isneginf(matrix[names.index("000003_2")]).all()
    rows = [
        f"{names[i]},{names[j]},{matrix[i, j]}" for i, j in itertools.combinations(range(48), 2)
    ]
    (tmp_path / "saved.csv").write_text("\n".join(["probe,gallery,score", *rows]))
    both = fpvit.evaluate(
        shards.path, models=run, scores=tmp_path / "saved.csv", out=tmp_path / "b"
    )
    assert both["systems"]["run"] == system
    for key in ("eer", "tar_at_far", "search"):
        assert both["systems"]["saved"][key] == system[key]


def test_shards_that_do_not_fit_the_model_name_the_setting(run, tmp_path):
    fpvit.synthesize(tmp_path / "prints", fingers=2, impressions=2)
    canvas = fpvit.CanvasSettings(**vars(SMALL_CANVAS) | {"image": "enhanced"})
    shards = fpvit.prepare(tmp_path / "prints", tmp_path / "shards", canvas=canvas)
    with pytest.raises(fpvit.InputError, match=r"have image=enhanced.* --canvas\.image=grey"):
        fpvit.evaluate(shards.path, models=run, out=tmp_path / "report")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_keeps_names_as_text(tmp_path):
    name = '_<script>$\\x$"&'
    text = "probe,gallery,score\na_1,a_2,9\nb_1,b_2,2\na_1,b_1,3\na_1,b_2,1\na_2,b_1,0\na_2,b_2,0\n"
    files = [tmp_path / folder / f"{name}.csv" for folder in ("_one", "two")]
    for file in files:
        file.parent.mkdir()
        file.write_text(text)
    metrics = fpvit.evaluate(scores=files, out=tmp_path / "report")
    assert list(metrics["systems"]) == [f"_one/{name}", f"two/{name}"]
    page = Page((tmp_path / "report/report.html").read_text())
    assert "script" not in page.tags
    assert f"two/{name}" in page.text
    assert "25.000%" in page.text
    assert len(page.links) == 5
    for link in page.links:
        png = base64.b64decode(link.removeprefix("data:image/png;base64,"), validate=True)
        assert Image.open(io.BytesIO(png)).width > 500


# No threshold accepts a pair that failed, so if all did, every genuine pair is an error.
@pytest.mark.parametrize(("score", "eer"), [("5", 0.5), ("-inf", 1.0)])
def test_scores_that_are_all_the_same(score, eer, tmp_path):
    rows = [f"{a},{b},{score}" for a, b in itertools.combinations(["a_1", "a_2", "b_1"], 2)]
    (tmp_path / "flat.csv").write_text("\n".join(["probe,gallery,score", *rows]))
    assert fpvit.evaluate(scores="flat.csv", out=tmp_path)["systems"]["flat"]["eer"] == eer


TABLE = Table("A & B", ["Name", "TAR"], [["[a_b](c)|<i>\n\\input{x} 5% $#", "1 ± 2"]], "In %.")


def test_names_stay_text_in_markdown():
    assert TABLE.markdown().splitlines()[2:5] == [
        "| Name | TAR |",
        "|---|--:|",
        r"| \[a\_b\](c)\|\<i\> \\input{x} 5% \$# | 1 ± 2 |",
    ]


def test_names_stay_text_in_latex():
    lines = TABLE.latex().splitlines()
    assert r"\caption{A \& B. In \%.}" in lines
    assert (
        r"{[}a\_b](c)\textbar{}\textless{}i\textgreater{} \textbackslash{}input\{x\} 5\% \$\# "
        r"& 1 $\pm$ 2 \\"
    ) in lines
