import jax
import numpy as np
import pytest
from flax import nnx
from scipy import ndimage, special

import fpvit
from fpvit.base.mesh import make_mesh
from fpvit.inference.extraction import open_model
from fpvit.inference.runs import read_metrics
from fpvit.networks.losses import LossConfig, Pairs
from fpvit.networks.network import Runtime
from fpvit.networks.vit import ViT, ViTConfig
from fpvit.prints.canvas import Canvas, stack
from fpvit.prints.neighbourhoods import unpack_field
from fpvit.training.step import Trainer
from fpvit.training.teaching import Teaching, TeachingConfig, mate_loss, with_teaching
from tests.support import canvas_parts

CANVAS = fpvit.CanvasSettings()
PARTS = ("image", "map", "mask", "ridge_field", "minutiae", "places")


def batch_of(pairs, parts=PARTS):
    """Both prints of a pair are the same, so their places are those on the canvas."""
    prints = [canvas_parts(number // 2) for number in range(2 * pairs)]
    placed = [one | {"places": 2 * one.minutiae[:, :2]} for one in prints]
    return stack(placed, parts, 24) | {"finger": np.arange(2 * pairs) // 2}


def test_the_mate_loss_against_loops():
    rng = np.random.default_rng(0)
    fingers = np.repeat([4, 1, 4, 9, 2, 3, 5, 6], 2)  # One finger was drawn twice.
    tokens, present = rng.normal(size=(16, 6, 3)), rng.random((16, 6)) < 0.8
    places = rng.uniform(0, 18, (16, 6, 2))
    places[rng.random((16, 6)) < 0.2] = places[6:8] = np.nan
    vectors, terms = tokens / np.linalg.norm(tokens, axis=2, keepdims=True), []
    for row, slot in zip(*np.nonzero(present), strict=True):
        mate = row ^ 1
        gaps = np.linalg.norm(places[row, :, None] - places[mate], axis=2)
        gaps[np.isnan(gaps) | ~np.outer(present[row], present[mate])] = np.inf
        other = gaps[slot].argmin()
        if gaps[slot, other] < 8 and gaps[:, other].argmin() == slot:
            group = range(row // 8 * 8 + mate % 2, row // 8 * 8 + 8, 2)
            rivals = [r for r in group if r == mate or fingers[r] != fingers[row]]
            logits = 12 * vectors[rivals][present[rivals]] @ vectors[row, slot]
            terms.append(special.logsumexp(logits) - 12 * vectors[mate, other] @ vectors[row, slot])
    batch, loss = Canvas(places=places, present=present, finger=fingers), jax.jit(mate_loss)
    assert len(terms) > 20 and loss(tokens, batch) == pytest.approx(np.mean(terms), rel=1e-4)
    assert loss(tokens, batch | {"places": np.nan * places}) == 0


@pytest.mark.slow
@pytest.mark.parametrize("teacher", ["v2", "v3"])
def test_the_losses_on_patches_against_loops(teacher):
    sizes = {"patch_px": 40, "border_px": 32, "width": 8, "depth": 1, "heads": 1, "mlp_width": 8}
    vit = ViT(ViTConfig(**sizes, pool="bands"), CANVAS, Runtime(), nnx.Rngs(0))
    config = TeachingConfig(mate_weight=0, field_weight=2, teacher_weight=3, teacher=teacher)
    head = Teaching(Pairs(LossConfig(), 512, 2, nnx.Rngs(0)), vit, config, CANVAS, nnx.Rngs(0))
    rng, batch = np.random.default_rng(0), batch_of(2)
    for layer in (head.to_field, head.to_teacher):
        layer.kernel[...] = rng.normal(0, 0.3, layer.kernel.shape).astype("f")
    both = jax.jit(lambda one: (head.loss_and_metrics(vit, one), vit.with_factors(one)))
    found, (_, (tokens, _)) = jax.device_get(both(batch))

    field = unpack_field(batch.mask, batch.ridge_field)[..., [0, 1, 2, 4]] * [1, 1, 1, 5]
    taught = open_model(teacher).network.encoded(batch)[0]
    places = (batch.minutiae[..., 1::-1] + 0.5 - 32) / 40
    seen = batch.present & ((places > 0) & (places < 4)).all(-1)
    taught = taught - taught[seen].mean(0)
    taught /= np.linalg.norm(taught, axis=-1, keepdims=True)
    field_errors, wanted = [], np.zeros((4, 16, taught.shape[-1]))
    for number, patch in np.ndindex(4, 16):
        top, left = 8 + 10 * np.array(divmod(patch, 4))
        guess = 0.3 * tokens[number, patch] @ np.asarray(head.to_field.kernel[...])
        field_errors.append(guess - field[number, top : top + 10, left : left + 10].ravel())
        alone, at = np.eye(16)[patch].reshape(4, 4), places[number, seen[number]].T - 0.5
        shares = ndimage.map_coordinates(alone, at, order=1, mode="grid-constant")
        wanted[number, patch] = shares @ taught[number, seen[number]]
    errors = 0.05 * tokens @ np.asarray(head.to_teacher.kernel[...]) - wanted
    field_loss = 4 * np.mean(np.square(field_errors))
    teacher_loss = (errors**2).sum() / (wanted**2).sum()
    assert 0 < seen.sum() < batch.present.sum()
    assert found["field_loss"] == pytest.approx(field_loss, rel=1e-3)
    assert found["teacher_loss"] == pytest.approx(teacher_loss, rel=1e-3)
    total = found["embedding_loss"] + 2 * field_loss + 3 * teacher_loss
    assert found["loss"] == pytest.approx(total, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "names"), [("v3", ["mate"]), ("vit1", ["mate", "field", "teacher"])]
)
def test_training_lowers_each_loss(preset, names):
    sizes = {"model.width": 16, "model.depth": 1, "model.mlp_width": 16, "model.heads": 2}
    rate = {"optimizer.warmup_steps": 1, "optimizer.learning_rate": 0.03}
    config = fpvit.load_config(preset, sizes | rate | {"batch_size": 8, "draw_by": "fingers"})
    trainer = Trainer(config, CANVAS, 4, 40, make_mesh(jax.devices()[:2]))
    state, batch, logged = trainer.new_state(), batch_of(4, trainer.parts), []
    for _ in range(40):
        state, metrics = trainer.step(state, batch)
        logged.append([float(metrics[f"{name}_loss"]) for name in names])
    assert (np.mean(logged[-5:], 0) < np.mean(logged[:5], 0)).all()
    assert np.mean(logged[-5:], 0)[0] < 0.8 * np.mean(logged[:5], 0)[0]


@pytest.mark.parametrize(
    ("preset", "changes", "message"),
    [
        ("tiny", {"teaching.mate_weight": 1}, "train on pairs.*teaching.mate_weight=0"),
        ("v3", {"model.name": "deepprint", "model.stages": "1,1,1,1"}, "mate_weight=0"),
        ("vit1", {"model.pool": "class"}, "sums its tokens.*field_weight=0.*teacher_weight=0"),
        ("v3", {"teaching.field_weight": 1}, "needs a ViT. Add --config.teaching.field_weight=0"),
        ("vit1", {"model.patch_px": 10, "model.border_px": 2, "model.map_cell_px": 5}, "of 4"),
        ("vit1", {"teaching.teacher": "v1"}, "teaching.teacher"),
    ],
)
def test_a_loss_is_refused_where_it_cannot_work(preset, changes, message):
    with pytest.raises(fpvit.InputError, match=message):
        Trainer(fpvit.load_config(preset, changes), CANVAS, 4, 1, make_mesh())


def test_a_subclass_whose_own_method_would_be_passed_over_is_refused():
    class OwnViT(ViT):
        def __call__(self, canvases):
            return -super().__call__(canvases)

    class OwnPairs(Pairs):
        def loss_and_metrics(self, network, batch):
            return {}

    config, rngs = TeachingConfig(**fpvit.load_config("vit1").teaching), nnx.Rngs(0)
    sizes = ViTConfig(width=4, depth=1, heads=1, mlp_width=4, pool="mean")
    for kind, loss, need in ((OwnViT, Pairs, "sums its tokens"), (ViT, OwnPairs, "of pairs")):
        network = nnx.eval_shape(lambda kind=kind: kind(sizes, CANVAS, Runtime(), nnx.Rngs(0)))
        with pytest.raises(fpvit.InputError, match=need):
            with_teaching(loss(LossConfig(), 4, 2, rngs), network, config, CANVAS, rngs)


@pytest.mark.slow
def test_prints_without_places_train_with_no_mate_loss(shards, tmp_path, caplog):
    sizes = {"model.width": 16, "model.depth": 1, "model.mlp_width": 16, "batch_size": 16}
    run = {"total_steps": 2, "log_every": 1, "validation.share": 0, "draw_by": "fingers"}
    fpvit.train("v3", shards.path, tmp_path, overrides=sizes | run)
    last = read_metrics(tmp_path)[-1]
    assert last["mate_loss"] == 0 and last["loss"] == last["embedding_loss"] > 0
    assert "mate_weight has no effect" in caplog.text
