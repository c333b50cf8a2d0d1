import io
import json

import jax
import numpy as np
import pytest
from PIL import Image
from scipy import special
from sklearn import metrics

import fpvit
from fpvit import plots
from fpvit.cli.main import main
from fpvit.inference.explanations import (
    agreeing_minutiae,
    attention_map,
    occlusion_saliency,
    share_used,
)
from fpvit.inference.extraction import open_model
from fpvit.inference.model import load_model
from fpvit.inference.runs import read_metrics
from fpvit.matching.features import used_minutiae
from fpvit.prints.canvas import Canvas, stack
from tests.support import canvas_parts, impression, parts_of_image, random_network


@pytest.fixture(scope="module")
def explored(shards, run):
    return fpvit.explore(shards.path, run)


def test_a_run_is_explored_on_the_fingers_that_it_was_validated_on(run):
    held_out = fpvit.explore(model=run)
    assert len(held_out.names) == 12
    assert held_out.metrics()["eer"] == pytest.approx(load_model(run).training["validation_eer"])
    with pytest.raises(fpvit.InputError, match="Only a workdir has its own"):
        fpvit.explore()


def test_a_sample_has_whole_fingers_and_their_own_rows(explored, prints, run):
    sample = fpvit.explore(prints, run, max_prints=6)
    assert np.unique(sample.fingers, return_counts=True)[1].tolist() == [3, 3]
    rows = [explored.names.index(name) for name in sample.names]
    np.testing.assert_allclose(sample.embeddings, explored.embeddings[rows], atol=1e-4)


def test_fusion_ends_at_each_models_own_eer(explored):
    perfect = np.eye(16)[np.arange(48) // 3]
    other = type(explored)(**vars(explored) | {"embeddings": perfect})
    eers = plots.plot_fusion({"a": explored, "b": other}).axes[1].lines[0].get_ydata()
    upper = np.triu_indices(48, 1)
    far, tar, _ = metrics.roc_curve(explored.same_finger[upper], explored.scores[upper])
    assert eers[0] == pytest.approx(np.maximum(far, 1 - tar).min(), abs=0.02)
    assert eers[-1] == 0


def test_curves_and_matrices_hold_their_data(run):
    losses = [entry["loss"] for entry in read_metrics(run)[1:]]
    assert plots.plot_training(run).axes[0].lines[0].get_ydata().tolist() == losses
    scores = [[1, 0.25, -np.inf], [0.25, 1, -np.inf], [-np.inf] * 3]
    figure = plots.plot_score_matrix(scores, ["$\\bad{$", "b", "c"])
    figure.savefig(io.BytesIO())
    assert [text.get_text() for text in figure.axes[0].texts] == ["0.25", "0.25"]


def test_saliency_is_zero_where_there_is_no_print(run):
    half = np.array(impression(0).image)
    half[:, :170] = 255
    model = load_model(run)
    parts = parts_of_image(half, model.canvas)
    saliency = occlusion_saliency(model, parts)
    bare = np.flatnonzero(parts["mask"].any(0))[0] * 4 - 16
    assert bare > 0
    assert saliency[:, :bare].max() < 1e-3 * saliency.max()


def test_coarse_saliency_is_the_fall_of_the_cosine_when_a_square_is_hidden():
    model, whole = open_model("v2"), canvas_parts(0)
    mask, field = np.array(whole.mask), np.array(whole.ridge_field)
    mask[24:32, 16:24] = field[24:32, 16:24] = 0
    outside = (np.abs(whole.minutiae[:, :2] + 0.5 - [80, 112]) > 16).any(1)
    hidden = Canvas(mask=mask, ridge_field=field, minutiae=whole.minutiae[outside])
    fall = 1 - np.dot(*model.embed_each([whole, hidden]))
    saliency = occlusion_saliency(model, whole, coarse=True)
    assert fall > 0.001
    np.testing.assert_allclose(saliency[96:128, 64:96], fall, atol=1e-5)


def test_partners_are_the_same_minutiae_in_a_shifted_print():
    """Two minutiae a few pixels apart have the same neighbourhood, so such twins are left out."""
    parts = canvas_parts(0)
    gaps = np.linalg.norm(parts.minutiae[:, None, :2] - parts.minutiae[:, :2], axis=-1)
    parts |= {"minutiae": parts.minutiae[(gaps < 8).sum(1) == 1]}
    moved = parts.only(["mask", "ridge_field"]).apply(lambda part: np.roll(part, 3, axis=1))
    moved |= {"minutiae": parts.minutiae[::-1] + np.float32([12, 0, 0, 0, 0])}
    both, settings = [parts, moved], fpvit.CanvasSettings()
    (partners,) = agreeing_minutiae(dict(enumerate(both)), settings, [(0, 1)])
    ours, theirs = (used_minutiae(both[side], settings)[partners[:, side]] for side in (0, 1))
    assert len(ours) > 20
    np.testing.assert_allclose(theirs - ours, [[12, 0, 0, 0]] * len(ours), atol=1e-4)


def test_the_plots_show_the_figures():
    rng = np.random.default_rng(0)
    fingers = np.arange(600) // 6
    vectors = rng.normal(size=(100, 24))[fingers] + rng.normal(size=(600, 24))
    result = fpvit.evaluate_embeddings(vectors / np.linalg.norm(vectors, axis=1)[:, None], fingers)

    far, frr = plots.plot_det({"a": result}).axes[0].lines[0].get_data()
    assert abs(far[np.abs(far - frr).argmin()] - result.roc.eer) < 0.002
    assert abs(frr[far <= 0.01].min() - (1 - result.roc.tar_at(0.01))) < 0.002
    ranks, cmc = plots.plot_cmc({"a": result}).axes[0].lines[0].get_data()
    assert (ranks[4], cmc[4]) == (5, result.metrics()["search"]["cmc"]["5"])
    impostor, genuine = (p.get_data() for p in plots.plot_scores("a", result).axes[0].patches)
    middles = (genuine.edges[1:] + genuine.edges[:-1]) / 2
    np.testing.assert_allclose(
        [impostor.values @ middles, genuine.values @ middles], [0, 0.5], atol=0.03
    )


def test_no_threshold_makes_a_failed_print_succeed():
    fingers = np.arange(80) // 4
    vectors = np.eye(20)[fingers]
    vectors[::4] = np.nan  # One print of each finger, which is in three of its six pairs.
    result = fpvit.evaluate_embeddings(vectors, fingers)

    assert plots.plot_det({"a": result}).axes[0].lines[0].get_ydata().min() == 0.5
    search = result.search.protocol
    found = (search.probes % 4 > 0) & (search.gallery[search.mates] % 4 > 0)
    missed = np.mean(~found[search.on_watchlist[search.mates]])
    assert plots.plot_open_set({"a": result}).axes[0].lines[0].get_ydata().min() == missed


def test_the_share_of_a_print_that_saliency_covers():
    mask, heat = np.zeros((10, 10)), np.ones((40, 40))
    mask[:5] = 1
    assert share_used(heat, Canvas(mask=mask)) == 0.8
    heat[:20, 10:] = 0
    assert share_used(heat, Canvas(mask=mask)) == 0.2


def test_attention_is_the_rollout_of_what_the_blocks_compute(shards):
    sizes = {"model.width": 8, "model.heads": 2, "model.depth": 2, "model.mlp_width": 8}
    vit = random_network("vit_concat", **sizes, **{"model.border_px": 8})
    (canvas,) = shards.read([0])
    tokens, flow = jax.jit(vit.tokens)(stack([canvas], vit.reads)), np.eye(10)
    for block in vit.blocks:
        qkv = np.asarray(block.qkv(block.attention_norm(tokens)))[0].reshape(10, 3, 2, 4)
        heads = [special.softmax(qkv[:, 0, h] @ qkv[:, 1, h].T / 2, axis=1) for h in (0, 1)]
        flow = (np.mean(heads, 0) + np.eye(10)) / 2 @ flow
        tokens = jax.jit(block.__call__)(tokens)
    found = attention_map(vit, canvas)
    assert found.shape == (64, 64)
    assert not found[:8].any()
    np.testing.assert_allclose(
        found[8:56:16, 8:56:16].ravel(), flow[0, 1:] / flow[0, 1:].sum(), 1e-4
    )


def test_explain_draws_each_print_and_lists_those_that_fail(prints, run, grey, tmp_path, capsys):
    blank, out = tmp_path / "blank.png", tmp_path / "out"
    Image.new("L", (300, 300), 255).save(blank)
    line = ["explain", prints / "000001_1.png", blank, "--model", run, "--out", out]
    assert main(list(map(str, line))) == 0
    found = json.loads((out / "explanation.json").read_text())
    assert list(found["failed"]) == ["blank"]
    entry = found["prints"]["000001_1"]
    assert f"{entry['share_of_print']['run']:.0%}" in capsys.readouterr().out
    assert np.ptp(np.asarray(Image.open(out / entry["picture"]).convert("L"))) > 200
    with pytest.raises(fpvit.InputError, match="holds no images"):
        fpvit.embed(out, run)
    assert list(fpvit.explain(fpvit.Fingerprint(grey, name="new"), out, run)["prints"]) == ["new"]
    assert json.loads((out / "explanation.json").read_text())["prints"]["000001_1"] == entry
    (out / entry["picture"]).write_text("as another model drew it")
    assert main(list(map(str, line))) == 0
    with pytest.raises(fpvit.InputError, match="did not make it from the same input"):
        fpvit.explain(fpvit.Fingerprint(grey, name="000001_1"), out, run)
    (out / "explanation.json").write_text("mine")
    assert main(list(map(str, line))) == 2
    with pytest.raises(fpvit.InputError, match="outside the output folder"):
        fpvit.explain(fpvit.Fingerprint(grey, name="../x"), out, run)
