"""`train --dry-run`, for this machine and for others, and the names of devices."""

import re
import shutil

import jax
import pytest
from humanize import naturalsize

import fpvit
from fpvit.base import gpu_compiler
from fpvit.base.hardware import KINDS, find_hardware, kind_of_device
from fpvit.cli.main import main
from fpvit.inference.model import load_model
from fpvit.training import dry_run
from fpvit.training.dry_run import rehearse
from tests.programs import most_look_ups
from tests.support import SMALL_CANVAS, SMALL_RUN, flags


@pytest.fixture
def dry(shards, tmp_path, capsys):
    def run(*more, status=0):
        line = ["train", "--config", "tiny", "--data", shards.path, "--workdir", tmp_path / "run"]
        assert main([*map(str, [*line, *flags(SMALL_RUN), *more])]) == status
        assert not (tmp_path / "run").exists()
        out, err = capsys.readouterr()
        return dict(line.split(maxsplit=1) for line in out.splitlines()), err

    return run


@pytest.mark.parametrize(
    ("name", "devices", "gib"),
    [
        ("h100", 1, 80),
        (" H100-8", 8, 80),
        ("a100-80gb", 1, 80),
        ("a100-80gb-4", 4, 80),
        ("v6e-16", 16, 32),
        ("v5e-4", 4, 16),
        ("v4-32", 16, 32),
        ("v3-8", 8, 16),
        ("v5p-2x2x4", 16, 95),
    ],
)
def test_names_of_devices(name, devices, gib):
    hardware = find_hardware(name)
    assert (hardware.devices, hardware.memory_bytes) == (devices, gib << 30)


def test_jaxs_names_of_devices_are_known():
    assert kind_of_device("TPU v6 lite") == find_hardware("v6e-4").kind
    assert kind_of_device("abacus") is None


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--dry-run --for h10", "Did you mean 'h100'?"),
        ("--dry-run --for v6e-0", "Unknown device"),
        ("--dry-run --for=", "Unknown device"),
        ("--dry-run --for h100-99999", "the limit"),
        ("--for h100", "need --dry-run"),
        ("--save-program step.mlir", "need --dry-run"),
        ("--dry-run --for h100 --save-program /dev/null/step.mlir", "cannot be written"),
        ("--save-compiled step.hlo", "need --dry-run"),
        ("--dry-run --for v6e-8 --save-compiled step.hlo", "needs a compiler"),
        ("--dry-run --for gpu --save-compiled step.hlo", "needs a compiler"),
        ("--dry-run --save-compiled step --save-program step", "a file each"),
    ],
)
def test_a_mistake_is_named_at_once(dry, line, message):
    assert message in dry(*line.split(), status=2)[1]


@pytest.mark.parametrize("flag", ["--save-program", "--save-compiled"])
def test_a_step_replaces_no_other_file(dry, flag, tmp_path):
    (file := tmp_path / "notes.txt").write_text("mine")
    assert "did not make it" in dry("--dry-run", flag, file, status=2)[1]
    assert file.read_text() == "mine"


@pytest.mark.slow
@pytest.mark.skipif(not gpu_compiler.can_compile_for(KINDS["h100"]), reason="needs the extra cuda")
def test_the_gpu_compiler_gives_the_memory_the_traffic_and_a_bound(dry, tmp_path):
    (file := tmp_path / "step.hlo").write_text("HloModule jit__step, of an earlier run")
    told, _ = dry("--dry-run", "--for=h100-2", "--config.model.width=32", "--save-compiled", file)
    assert "__cudnn$fmhaSoftmaxBackward" in file.read_text()
    assert "about" not in told["memory"]
    assert told["collectives"].startswith("all-reduce")
    moved = sum(kernel.bytes_moved for kernel in gpu_compiler.kernels_of(file.read_text()))
    assert told["traffic"].startswith(naturalsize(moved))
    rate = SMALL_RUN["batch_size"] * 3350e9 / moved
    assert re.fullmatch(f"at most {rate:,.0f} prints/s, .* not a measurement", told["speed"])


@pytest.mark.slow
def test_the_step_of_a_pod_has_its_mesh_and_exchanges_the_gradients(dry, tmp_path):
    file = tmp_path / "step.mlir"
    told, _ = dry("--dry-run", "--for=v6e-16", "--config.batch_size=48", "--save-program", file)
    assert told["steps"] == "6 left, of 48 prints: 3 a device"
    assert told["kernels"] == "bfloat16, xla attention, matmul resampling"
    assert "a device of 34.4 GB" in told["memory"]
    weights = sum(int(n.replace(",", "")) for n in re.findall(r"\d[\d,]*\d", told["parameters"]))
    # The loss and the accuracy are added. The block's norms get their gradients from the kernels'.
    assert told["collectives"].startswith(f"all-reduce of {weights + 2 - 4 * 24:,} values")
    assert "mhlo.num_partitions = 16" in file.read_text()
    assert most_look_ups(file.read_text()) == 0


@pytest.mark.slow
def test_a_gpu_is_checked_with_its_own_rules_and_not_with_this_machines(dry, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_compiler, "can_compile_for", lambda _: False)
    file = tmp_path / "step.mlir"
    only_there = flags({"batch_size": 3, "attention": "cudnn", "model.width": 32})
    told, _ = dry("--dry-run", "--for=h100", *only_there, "--save-program", file)
    assert told["collectives"] == "none"
    assert told["memory"].startswith("about") and "speed" not in told
    assert "__cudnn$fmhaSoftmaxBackward" in file.read_text()
    assert "from Ampere on" in dry("--dry-run", "--for=t4", *only_there, status=2)[1]


@pytest.mark.slow
def test_a_step_that_does_not_fit_is_refused_with_a_change_that_works(dry):
    large = {"batch_size": 16384, "model.mlp_width": 4096, "model.depth": 2}
    told, message = dry("--dry-run", "--for=t4", *flags(large), status=2)
    assert "a device of 12.1 GB" in told["memory"]
    (parts,) = re.findall(r"--config\.accumulation_steps=(\d+)", message)
    config = fpvit.load_config("tiny", SMALL_RUN | large | {"accumulation_steps": parts})
    report = rehearse(config, find_hardware("t4"), canvas=SMALL_CANVAS)
    assert report.memory_bytes < report.memory_limit
    assert not report.remedies


@pytest.fixture
def dry_here(shards, capsys):
    def run(workdir, *more, status=0, settings=SMALL_RUN):
        line = ["train", "--config", "tiny", "--data", shards.path, "--workdir", workdir]
        assert main([*map(str, line), "--dry-run", *flags(settings), *more]) == status
        out, err = capsys.readouterr()
        return dict(line.split(maxsplit=1) for line in out.splitlines()) if not status else err

    return run


@pytest.mark.slow
def test_a_dry_run_writes_nothing_and_tells_what_the_run_takes(dry_here, run, tmp_path):
    told = dry_here(tmp_path / "new", f"--stage={tmp_path / 'stage'}")
    assert not any(tmp_path.iterdir())
    network = load_model(run).network
    parameters = sum(leaf.size for leaf in jax.tree.leaves(network))
    assert told["parameters"] == f"{parameters:,}, and {12 * 24} in the classifier"
    assert told["data"] == "36 prints of 12 fingers, 12 held out"
    assert told["steps"] == "6 left, of 8 prints: 1 a device"
    # These are the weights and Adam's two moments in float32, and five counts of the steps.
    assert (
        f"of which {naturalsize(12 * (parameters + 12 * 24) + 5 * 4)} is weights" in told["memory"]
    )

    copy = shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns("6"))
    before = {file: file.read_bytes() for file in copy.rglob("*") if file.is_file()}
    told = dry_here(copy)
    assert "resumes after step 3" in told["workdir"]
    assert told["steps"].startswith("3 left")
    assert before == {file: file.read_bytes() for file in copy.rglob("*") if file.is_file()}


def test_a_dry_run_finds_what_would_stop_the_run(dry_here, run, prints, tmp_path, monkeypatch):
    assert "does not divide among 8" in dry_here(tmp_path, "--config.batch_size=12", status=2)
    assert "mesh.fsdp=3 does not divide" in dry_here(tmp_path, "--config.mesh.fsdp=3", status=2)
    assert "seed=0 (now 1)" in dry_here(run, "--config.seed=1", status=2)
    assert "Choose an empty folder" in dry_here(prints, status=2)
    assert "holds no model weights" in dry_here(tmp_path, "--init-from=absent", status=2)
    (tmp_path / "file").touch()
    assert "file" in dry_here(tmp_path / "file/run", status=2)
    monkeypatch.setattr(dry_run, "free_bytes", lambda _: 1000)
    assert "Checkpoints need" in dry_here(tmp_path / "new", status=2)
