import jax
import numpy as np
import pytest
from scipy import special

import fpvit
from fpvit.base.mesh import make_mesh
from fpvit.data.batches import Batches
from fpvit.inference.checkpoints import Checkpoints, load_checkpoint, verify_checkpoint
from fpvit.inference.model import Model, weights_of
from fpvit.networks.network import by_name
from fpvit.prints.canvas import Canvas
from fpvit.training.pace import abstract_batch
from fpvit.training.step import Trainer
from tests.support import NARROW, PLAIN_RUN, SMALL_RUN

pytestmark = pytest.mark.usefixtures("unoptimised")

PLAIN_16 = PLAIN_RUN | {"batch_size": 16}
UNOPTIMISED = {"xla_backend_optimization_level": 0}


def trainer_on(devices, shards, **overrides):
    config = fpvit.load_config("tiny", SMALL_RUN | {"batch_size": 16} | overrides)
    return Trainer(config, shards.settings, 16, 6, make_mesh(jax.devices()[:devices]))


def advance(trainer, state, shards, stop):
    batches = Batches(shards, np.arange(48), 16, 0, trainer.parts, trainer.loss.in_pairs)
    losses = []
    with batches.stream(int(state.step), stop, trainer.mesh) as stream:
        for batch in stream:
            state, metrics = trainer.step(state, batch)
            losses.append(float(metrics["loss"]))
    return state, losses


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"loss.kind": "softmax", "augmentation.noise": 0.3},
        PLAIN_16 | {"loss.kind": "margin", "optimizer.kind": "muon"},
        {
            "loss.kind": "pairs",
            "model.name": "minutiae_net",
            "augmentation.reshape_fingers": 0.1,
        },
    ],
)
def test_one_and_eight_devices_give_the_same_losses(options, shards, tmp_path):
    one, eight = (trainer_on(devices, shards, **options) for devices in (1, 8))
    expected = advance(one, one.new_state(), shards, 6)[1]
    halfway, losses = advance(eight, first := eight.new_state(), shards, 3)
    # On a CPU, a save in the background may share a state's memory, so this state was never saved.
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(first.optimizer)), "it is donated"
    checkpoints = Checkpoints(tmp_path, keep=1)
    checkpoints.save(3, halfway, Model(eight.network(halfway), shards.settings))
    losses += advance(eight, halfway, shards, 6)[1]
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    assert len(set(expected)) == 6
    assert eight.step._cache_size() == 1, "the step compiles once"

    # What eight devices saved goes on alike on one.
    checkpoints.close()
    assert verify_checkpoint(tmp_path / "3")
    restored = Checkpoints(tmp_path, keep=1).restore(one.abstract_state(), 3)
    np.testing.assert_allclose(advance(one, restored, shards, 6)[1], expected[3:], rtol=1e-4)


@pytest.mark.slow
def test_the_model_is_the_average_of_the_weights_of_a_plain_run(shards, tmp_path):
    plain, averaging = (
        trainer_on(1, shards, **PLAIN_16, **{"optimizer.average_decay": decay})
        for decay in (0, 0.25)
    )
    state, expected = plain.new_state(), {}
    for step, decay in enumerate([0, 0.1, 2 / 11, 0.25, 0.25, 0.25], start=1):
        state = advance(plain, state, shards, step)[0]
        for name, value in by_name(state.params["network"]).items():
            expected[name] = decay * expected.get(name, 0) + (1 - decay) * np.array(value)

    def saved(state):
        checkpoints = Checkpoints(tmp_path, keep=1)
        checkpoints.save(int(state.step), state, Model(averaging.network(state), shards.settings))
        checkpoints.close()

    saved(advance(averaging, averaging.new_state(), shards, 3)[0])
    resumed = Checkpoints(tmp_path, keep=1).restore(averaging.abstract_state(), 3)
    saved(last := advance(averaging, resumed, shards, 6)[0])
    for network in (averaging.network(last), load_checkpoint(tmp_path / "6").network):
        for name, value in weights_of(network).items():
            if not name.endswith("qkv.bias"):  # A key's bias has no gradient except rounding.
                np.testing.assert_allclose(value, expected[name], atol=2e-6)
    moved = state.params["network"]["project"]["kernel"] - expected["project.kernel"]
    assert np.abs(moved).max() > 2e-5


def assert_same_training(one, other, shards):
    results = [advance(trainer, trainer.new_state(), shards, 3) for trainer in (one, other)]
    (expected, expected_losses), (state, losses) = results
    np.testing.assert_allclose(losses, expected_losses, rtol=2e-4)
    # Adam's moments hold the gradients as they were, where its steps would blow up rounding.
    for moments in zip(*(jax.tree.leaves(s.optimizer) for s in (state, expected)), strict=True):
        np.testing.assert_allclose(*moments, rtol=0.02, atol=2e-5)
    return state


def assert_parts_are_alike_on_four_devices(options, shards):
    options = PLAIN_16 | options | {"accumulation_steps": 2, "optimizer.learning_rate": 1e-6}
    one = trainer_on(1, shards, **options)
    four = trainer_on(4, shards, **options, **{"mesh.fsdp": 2, "remat": True})
    assert_same_training(one, four, shards)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"model.name": "resnet"}, {"model.name": "deepprint", "loss.kind": "softmax"}]
)
def test_batch_statistics_of_parts_do_not_depend_on_the_devices(options, shards):
    """This keeps XLA's optimisations, without which one of its gradients rounds too differently."""
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        assert_parts_are_alike_on_four_devices(options | NARROW, shards)
    finally:
        jax.config.update("jax_disable_most_optimizations", True)


@pytest.mark.slow
def test_fsdp_accumulation_and_remat_learn_what_one_device_learns(shards):
    changes = {"mesh.fsdp": 4, "accumulation_steps": 2, "remat": True}
    plain, thrifty = (
        trainer_on(1, shards, **PLAIN_16),
        trainer_on(8, shards, **PLAIN_16, **changes),
    )
    state = assert_same_training(plain, thrifty, shards)
    assert state.params["head"]["centres"].shape == (16, 24)
    for leaf in jax.tree.leaves(state):
        share = 4 if leaf.ndim > 1 else 1
        assert leaf.addressable_shards[0].data.size == leaf.size // share


@pytest.mark.slow
def test_where_rows_interact_parts_do_not_depend_on_the_devices(shards):
    options = {"model.name": "minutiae_net", "loss.kind": "pairs", "optimizer.kind": "muon"}
    assert_parts_are_alike_on_four_devices(options, shards)


@pytest.mark.slow
def test_accumulation_and_remat_each_take_less_memory():
    def working_bytes(**overrides):
        config = fpvit.load_config("vit", {"batch_size": 16, "model.depth": 4} | overrides)
        trainer = Trainer(config, fpvit.CanvasSettings(), 10, 10, make_mesh(jax.devices()[:1]))
        lowered = trainer.step.lower(trainer.abstract_state(), abstract_batch(trainer, 8))
        return lowered.compile(UNOPTIMISED).memory_analysis().temp_size_in_bytes

    plain = working_bytes()
    assert working_bytes(accumulation_steps=4) < 0.5 * plain
    assert working_bytes(remat=True) < 0.7 * plain


@pytest.mark.slow
def test_the_loss_is_cross_entropy_on_the_stored_canvas(shards):
    still = {f"augmentation.{key}": 0 for key in fpvit.load_config("tiny").augmentation}
    trainer = trainer_on(1, shards, **still, **{"loss.kind": "softmax"})
    state, batch = trainer.new_state(), Batches(shards, np.arange(48), 16, 0, trainer.parts).at(0)
    embeddings = np.asarray(jax.jit(trainer.network(state).__call__)(batch))
    logits = embeddings @ np.array(state.params["head"]["centres"]).T
    expected = -special.log_softmax(logits, axis=1)[np.arange(16), batch["finger"]].mean()
    assert advance(trainer, state, shards, 1)[1] == [pytest.approx(expected, rel=1e-5)]


@pytest.mark.slow
def test_the_papers_model_lowers_for_tpu_and_cuda_in_bfloat16():
    config = fpvit.load_config("vit_concat", {"precision": "bfloat16", "model.depth": 2})
    trainer = Trainer(config, fpvit.CanvasSettings(), 1000, 100, make_mesh())
    batch = Canvas(
        image=jax.ShapeDtypeStruct((256, 224, 224), np.uint8),
        finger=jax.ShapeDtypeStruct((256,), np.int32),
        minutiae=jax.ShapeDtypeStruct((256, 128, 4), np.float32),
        present=jax.ShapeDtypeStruct((256, 128), bool),
    )
    state = trainer.abstract_state()
    exported = jax.export.export(trainer.step, platforms=("tpu", "cuda"))(state, batch)
    assert exported.nr_devices == 8
    assert f"{256 * 197}x1536xbf16" in exported.mlir_module()
    assert {leaf.dtype for leaf in jax.tree.leaves(state.params)} == {np.dtype("float32")}
