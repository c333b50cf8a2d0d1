"""The cost of a step, and the dry run."""

import shutil

import jax
import jax.numpy as jnp
import pytest

import fpvit
from fpvit.base.mesh import make_mesh
from fpvit.cli.main import main
from fpvit.inference.model import load_model
from fpvit.training import dry_run
from fpvit.training.pace import count_flops, step_flops
from fpvit.training.step import Trainer
from tests.support import SMALL_RUN, flags


def flops_of(preset, **overrides):
    """For each print."""
    config = fpvit.load_config(preset, {"batch_size": 16} | overrides)
    return step_flops(Trainer(config, fpvit.CanvasSettings(), 2, 10, make_mesh()), 8) / 16


@pytest.mark.slow
def test_flops_are_three_times_the_published_forward_pass():
    # Multiply-adds at 224 px: 4.6e9 for ViT-S/16 (Touvron et al., 2021), 4.1e9 for ResNet-50.
    whole = flops_of("vit_concat", **{"model.pool": "mean"})
    assert whole == pytest.approx(3 * 2 * 4.6e9, rel=0.02)
    # The last block's attention, its mixing and its MLP are for the class token alone.
    spared = 3 * 2 * 196 * 384 * (2 * 197 + 384 + 2 * 1536)
    assert flops_of("vit_concat") == pytest.approx(whole - spared, rel=1e-4)
    assert flops_of("resnet50") == pytest.approx(3 * 2 * 4.1e9, rel=0.04)
    assert flops_of("tiny", remat=True, accumulation_steps=2, **{"optimizer.kind": "adamw"}) == (
        flops_of("tiny", **{"optimizer.kind": "adamw"})
    )


def test_flops_of_loops_and_strided_gradients():
    def repeated(matrix):
        return jax.lax.scan(lambda value, _: (value @ matrix, None), matrix[:2], length=5)[0]

    def convolved(image, kernel):
        return jax.lax.conv(image, kernel, (2, 2), "SAME").sum()

    assert count_flops(jax.make_jaxpr(repeated)(jnp.ones((3, 3))).jaxpr) == 5 * 2 * 2 * 3 * 3
    both = jax.make_jaxpr(jax.grad(convolved, (0, 1)))(
        jnp.ones((1, 3, 8, 8)), jnp.ones((5, 3, 2, 2))
    )
    assert count_flops(both.jaxpr) == 3 * 2 * (5 * 4 * 4) * (3 * 2 * 2)


@pytest.fixture
def dry(shards, capsys):
    def run(workdir, *more, status=0, settings=SMALL_RUN):
        line = ["train", "--config", "tiny", "--data", shards.path, "--workdir", workdir]
        assert main([*map(str, line), "--dry-run", *flags(settings), *more]) == status
        out, err = capsys.readouterr()
        return dict(line.split(maxsplit=1) for line in out.splitlines()) if not status else err

    return run


@pytest.mark.slow
def test_a_dry_run_writes_nothing_and_tells_what_the_run_takes(dry, run, tmp_path):
    told = dry(tmp_path / "new", f"--stage={tmp_path / 'stage'}")
    assert not any(tmp_path.iterdir())
    network = load_model(run).network
    parameters = sum(leaf.size for leaf in jax.tree.leaves(network))
    assert told["parameters"] == f"{parameters:,}, and {12 * 24} in the classifier"
    assert told["data"] == "36 prints of 12 fingers, 12 held out"
    assert told["steps"] == "6 left, of 8 prints: 1 a device"
    # Weights and Adam's two moments, in float32.
    assert f"of which {12 * (parameters + 12 * 24) / 1e6:.1f} MB is weights" in told["memory"]

    copy = shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns("6"))
    before = {file: file.read_bytes() for file in copy.rglob("*") if file.is_file()}
    told = dry(copy)
    assert "resumes after step 3" in told["workdir"]
    assert told["steps"].startswith("3 left")
    assert before == {file: file.read_bytes() for file in copy.rglob("*") if file.is_file()}


def test_a_dry_run_finds_what_would_stop_the_run(dry, run, prints, tmp_path, monkeypatch):
    assert "does not divide among 8" in dry(tmp_path, "--config.batch_size=12", status=2)
    assert "mesh.fsdp=3 does not divide" in dry(tmp_path, "--config.mesh.fsdp=3", status=2)
    assert "seed=0 (now 1)" in dry(run, "--config.seed=1", status=2)
    assert "Choose an empty folder" in dry(prints, status=2)
    assert "holds no model weights" in dry(tmp_path, "--init-from=absent", status=2)
    (tmp_path / "file").touch()
    assert "file" in dry(tmp_path / "file/run", status=2)
    monkeypatch.setattr(dry_run, "free_bytes", lambda _: 1000)
    assert "Checkpoints need" in dry(tmp_path / "new", status=2)
