"""Lowers the training step of the presets for real accelerators, without having any."""

import jax
import pytest

import fpvit
from fpvit.base.hardware import find_hardware
from fpvit.base.mesh import make_mesh
from fpvit.data.augmentation import augment
from fpvit.training.config import PRESETS
from fpvit.training.dry_run import estimated_bytes
from fpvit.training.pace import abstract_batch, count_flops, step_flops, traced_step
from fpvit.training.step import Trainer
from tests.programs import is_exact, most_look_ups, products

# vit_cpu is for CPUs, and vit_pod has the same layers. On a TPU, a quarter of its FLOPs would go to
# augmentation, which is more than the presets here may spend.
EVERY_PRESET = [
    pytest.param(name, marks=[pytest.mark.slow] * (name != "tiny"))
    for name in sorted(PRESETS.keys() - {"vit_cpu"})
]
SLOTS = 128
SHALLOW = {"model.depth": 2, "model.stages": "1,1,1,1"}  # More blocks would only repeat these.


def trainer_for(device, preset, **overrides):
    """A pod gets this process's eight devices. test_dry_run.py builds the mesh of sixteen."""
    hardware = find_hardware(device)
    config, mesh = (
        fpvit.load_config(preset, overrides),
        make_mesh(jax.devices()[: hardware.devices]),
    )
    return Trainer(config, fpvit.CanvasSettings(), 1000, 100, mesh, hardware.kind)


def lowered(trainer, platform):
    traced = traced_step(trainer, trainer.config.most_minutiae or SLOTS)
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("preset", EVERY_PRESET)
def test_an_h100_gets_bfloat16_and_the_fused_kernel_in_both_passes(preset):
    trainer = trainer_for("h100", preset, **SHALLOW)
    program, model = lowered(trainer, "cuda"), trainer.config.model
    fused = model.depth - (model.pool == "class") if model.name == "vit" else 0
    assert program.count("@__cudnn$fmhaSoftmax(") == fused
    assert program.count("@__cudnn$fmhaSoftmaxBackward(") == fused
    assert any("xbf16>" in product for product in products(program))


@pytest.mark.parametrize("preset", EVERY_PRESET)
def test_a_t4_multiplies_in_full_float32(preset):
    program = lowered(trainer_for("t4", preset, **SHALLOW), "cuda")
    assert "cudnn" not in program
    assert "bf16" not in program
    assert products(program)
    assert all(map(is_exact, products(program)))


@pytest.mark.parametrize("preset", EVERY_PRESET)
def test_a_tpu_step_gathers_no_pixels_and_spends_little_on_augmentation(preset):
    trainer = trainer_for("v6e-16", preset, **SHALLOW)
    assert most_look_ups(lowered(trainer, "tpu")) <= trainer.config.batch_size

    def augmented(batch):
        return augment(jax.random.key(0), batch, trainer.augmentation, trainer.canvas, "matmul")

    slots = trainer.config.most_minutiae or SLOTS
    flops = count_flops(jax.make_jaxpr(augmented)(abstract_batch(trainer, slots)).jaxpr)
    # The whole network has more FLOPs, so it is traced only if the shallow one has too few.
    if flops > step_flops(trainer, slots) / 5:
        trainer = trainer_for("v6e-16", preset)
    assert 0 < flops <= step_flops(trainer, slots) / 5


def test_the_check_for_gathers_sees_them_and_float32_is_exact_on_a_tpu():
    trainer = trainer_for("v6e-16", "tiny", resampling="gather", precision="float32")
    program = lowered(trainer, "tpu")
    assert most_look_ups(program) == trainer.config.batch_size * 224 * 224
    assert all(map(is_exact, products(program)))


@pytest.mark.slow
def test_each_of_many_gpus_gives_the_kernel_its_own_rows_and_lengths():
    changes = {"mesh.fsdp": 2, "remat": True, "accumulation_steps": 2}
    program = lowered(trainer_for("h100-8", "tiny", **changes), "cuda")
    calls = [line for line in program.splitlines() if "@__cudnn$fmhaSoftmax" in line]
    assert calls
    assert all("tensor<2x198x2x48xbf16>" in call and "tensor<2xi32>" in call for call in calls)


def test_the_estimate_of_memory_is_near_a_published_count_of_activations():
    def for_each_token_and_block(**overrides):
        sizes = {"batch_size": 4096, "optimizer.kind": "adamw", "model.pool": "mean"} | overrides
        one, three = (
            estimated_bytes(trainer_for("h100", "vit", **sizes, **{"model.depth": depth}), 8)
            for depth in (1, 3)
        )
        return (three - one) / (2 * 4096 * 197)

    # Korthikanti et al. (2022) count 34 bytes for each value of a 16-bit token. Of those, 2 are
    # masks for dropout, which we lack, and 4 are the inputs of the norms, which we do not keep.
    assert for_each_token_and_block() == pytest.approx(28 * 384, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "overrides"),
    [("tiny", {}), ("vit_concat", {"model.depth": 4, "remat": True})],
)
def test_the_estimate_of_memory_is_near_what_xla_assigns_in_float32(preset, overrides):
    trainer = trainer_for("cpu", preset, batch_size=64, **overrides)
    compiled = traced_step(trainer, 64).lower().compile({"xla_backend_optimization_level": 0})
    memory = compiled.memory_analysis()
    assigned = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    assert 2 / 3 < estimated_bytes(trainer, 64) / assigned < 1.1
