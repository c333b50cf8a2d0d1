import io

import numpy as np
import pytest
from sklearn import metrics

import fpvit
from fpvit import plots
from fpvit.inference.explanations import occlusion_saliency
from fpvit.inference.model import load_model
from fpvit.inference.runs import read_metrics
from fpvit.matching.local_on_devices import LocalFeatures, partners
from tests.support import canvas_parts, impression, parts_of_image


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
    np.testing.assert_allclose(sample.image_of(4), explored.image_of(rows[4]), atol=1)


def test_the_hardest_pairs_are_the_extremes(explored):
    vectors, names = explored.embeddings, explored.names
    pairs = sorted(
        (vectors[i] @ vectors[j], names[i], names[j]) for j in range(48) for i in range(j)
    )
    worst_mates = next(pair for pair in pairs if pair[1][:6] == pair[2][:6])
    best_impostors = next(pair for pair in pairs[::-1] if pair[1][:6] != pair[2][:6])
    titles = [axes.get_title() for axes in plots.plot_hardest_pairs(explored, 2).axes]
    assert titles[0] == "Same finger: {:.2f}\n{} and {}".format(*worst_mates)
    assert titles[2] == "Other fingers: {:.2f}\n{} and {}".format(*best_impostors)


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


def test_the_map_keeps_fingers_together():
    fingers = np.arange(40) // 4
    vectors = np.eye(10)[fingers] + 0.02 * np.random.default_rng(0).normal(size=(40, 10))
    lines = plots.plot_embedding_map(vectors, fingers).axes[0].lines
    places = np.concatenate([line.get_xydata()[::2] for line in lines])
    assert metrics.silhouette_score(places, fingers) > 0.7


def test_saliency_is_zero_where_there_is_no_print(run):
    half = np.array(impression(0).image)
    half[:, :170] = 255
    model = load_model(run)
    parts = parts_of_image(half, model.canvas)
    saliency = occlusion_saliency(model, parts)
    bare = np.flatnonzero(parts["mask"].any(0))[0] * 4 - 16
    assert bare > 0
    assert saliency[:, :bare].max() < 1e-3 * saliency.max()


def test_partners_are_the_same_minutiae_in_a_shifted_print():
    parts = canvas_parts(0)
    moved = parts.only(["mask", "ridge_field"]).apply(lambda part: np.roll(part, 3, axis=1))
    moved |= {"minutiae": parts.minutiae[::-1] + np.float32([12, 0, 0, 0, 0])}
    both = LocalFeatures.of([parts, moved], fpvit.CanvasSettings())
    ours, theirs = partners(both[:1], both[1:])
    assert len(ours) > 20
    np.testing.assert_allclose(theirs - ours, [[12, 0, 0, 0]] * len(ours), atol=1e-4)


def test_a_suspect_is_shown_beside_the_prints_that_it_is_compared_with(explored):
    name, like, mate = (explored.names[row] for row in (0, 5, 1))
    suspect = {"name": name, "kind": "other finger", "like": like, "score": 0.9}
    suspects = [suspect | {"mate": mate, "mate_score": 0.1}]
    row = plots.plot_suspects(type(explored)(**vars(explored) | {"suspects": suspects})).axes
    assert row[1].get_title() == f"Looks like: 0.9\n{like}"
    for axes, shown in zip(row, (0, 5, 1), strict=True):
        np.testing.assert_array_equal(axes.images[0].get_array(), explored.image_of(shown))
