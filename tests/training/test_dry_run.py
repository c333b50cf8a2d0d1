"""`train --dry-run --for DEVICE`, and the names of devices."""

import re

import pytest

import fpvit
from fpvit.base.hardware import find_hardware, kind_of_device
from fpvit.cli.main import main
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
    ],
)
def test_a_mistake_is_named_at_once(dry, line, message):
    assert message in dry(*line.split(), status=2)[1]


@pytest.mark.slow
def test_the_step_of_a_pod_has_its_mesh_and_exchanges_the_gradients(dry, tmp_path):
    file = tmp_path / "step.mlir"
    told, _ = dry("--dry-run", "--for=v6e-16", "--config.batch_size=48", "--save-program", file)
    assert told["steps"] == "6 left, of 48 prints: 3 a device"
    assert told["kernels"] == "bfloat16, xla attention, matmul resampling"
    assert "a device of 34.36 GB" in told["memory"]
    weights = sum(int(n.replace(",", "")) for n in re.findall(r"\d[\d,]*\d", told["parameters"]))
    assert told["collectives"].startswith(f"all-reduce of {weights + 2:,} values")
    assert "mhlo.num_partitions = 16" in file.read_text()
    assert most_look_ups(file.read_text()) == 0


@pytest.mark.slow
def test_a_gpu_is_checked_with_its_own_rules_and_not_with_this_machines(dry, tmp_path):
    file = tmp_path / "step.mlir"
    only_there = flags({"batch_size": 3, "attention": "cudnn", "model.width": 32})
    told, _ = dry("--dry-run", "--for=h100", *only_there, "--save-program", file)
    assert told["collectives"] == "none"
    assert "__cudnn$fmhaSoftmaxBackward" in file.read_text()
    assert "from Ampere on" in dry("--dry-run", "--for=t4", *only_there, status=2)[1]


@pytest.mark.slow
def test_a_step_that_does_not_fit_is_refused_with_a_change_that_works(dry):
    large = {"batch_size": 16384, "model.mlp_width": 4096, "model.depth": 2}
    told, message = dry("--dry-run", "--for=t4", *flags(large), status=2)
    assert "a device of 12.08 GB" in told["memory"]
    (parts,) = re.findall(r"--config\.accumulation_steps=(\d+)", message)
    config = fpvit.load_config("tiny", SMALL_RUN | large | {"accumulation_steps": parts})
    report = rehearse(config, find_hardware("t4"), canvas=SMALL_CANVAS)
    assert report.memory_bytes < report.memory_limit
    assert not report.remedies
