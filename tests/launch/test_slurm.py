import importlib
import subprocess
import sys

import pytest

from fpvit.cli.launchers import slurm
from fpvit.cli.launchers.slurm import has_cuda_plugin

SLURM = ["slurm", "--name", "run", "--time", "1-0:00:00", "--nodes", "2", "--gpus-per-node", "2"]
TRAIN = ["--", "train", "--config", "tiny", "--data", "gs://b/d", "--workdir", "run"]


def test_each_gpu_gets_a_task_with_the_arguments_as_the_dry_run_shows(fakes, awkward, tmp_path):
    line = [*SLURM, "--extra=--cpus-per-task=8", "--extra=--partition=a b"]
    fakes.job('echo "$WORKER:$SRUN_CPUS_PER_TASK"')
    printed = fakes.launch(*line, "--dry-run", "--", *awkward).out
    assert not fakes.calls()
    assert fakes.launch(*line, "--", *awkward).out == "42\n"
    assert (tmp_path / "run-42.log").read_text().split() == ["0:8", "1:8", "2:8", "3:8"]

    script = (fakes.root / "script").read_text()
    subprocess.run(["bash", "-c", printed], check=True)
    assert (fakes.root / "script").read_text() == script
    first, second = fakes.calls()
    assert first == second
    assert {"--gres=gpu:2", "--ntasks-per-node=2", "--signal=TERM@120", "--requeue"} < {*first}
    assert fakes.words(3) == [sys.executable, "-m", "fpvit", "embed", "--distributed", *awkward[1:]]
    assert not (tmp_path / "ran").exists()


def test_another_command_runs_as_one_task(fakes):
    line = ["minutiae", ".", "--out", "/tmp/shards"]
    done = fakes.launch(*SLURM[:5], "--gpus-per-node", 0, "--", *line)
    assert fakes.words(0)[3:] == line and not fakes.starts(1)
    assert not any(word.startswith("--gres") for word in fakes.calls()[0])
    assert "its own /tmp/shards" in done.err


def test_a_gpu_gets_cores_for_its_input_and_jax_may_not_fall_back_on_them(fakes, tmp_path):
    fakes.job('echo "$SRUN_CPUS_PER_TASK:$JAX_PLATFORMS"')
    fakes.launch(*SLURM, "--", "embed", ".", "--out=o.npz")
    assert (tmp_path / "run-42.log").read_text().split() == 4 * ["5:cuda,cpu"]


def test_a_python_without_cuda_gets_no_gpus(fakes, tmp_path, monkeypatch):
    monkeypatch.setattr(slurm, "has_cuda_plugin", lambda: False)
    embed = ["--", "embed", ".", "--out=o.npz"]
    assert "would be refused" in fakes.launch(*SLURM, "--dry-run", *embed).err
    assert "extra 'cuda'" in fakes.launch(*SLURM, *embed, status=2).err and not fakes.calls()
    fakes.launch(*SLURM, "--gpus-per-node=0", *embed)
    monkeypatch.delitem(sys.modules, "jax_plugins", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert not has_cuda_plugin()
    (tmp_path / "jax_plugins/xla_cuda12").mkdir(parents=True)
    importlib.invalidate_caches()
    assert has_cuda_plugin()


def test_a_further_resource_joins_the_gpus(fakes, shards):
    fakes.launch(*SLURM, "--extra=--gres=scratch:100", *TRAIN, "--data", shards.path)
    assert [word for word in fakes.calls()[0] if "gres" in word] == ["--gres=gpu:2,scratch:100"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*TRAIN, "--data", "absent"], "absent does not exist"),
        ([*TRAIN, "--config.batch_size=6"], "--config.batch_size=8"),
        (["--extra=--gpus-per-task=1", *TRAIN], "one task for each GPU"),
        (["--extra=--gres=scratch:9,gpu:1", *TRAIN], "one task for each GPU"),
        (["--extra=-N4", *TRAIN], "one task for each GPU"),
        (["--time", "2h", *TRAIN], "--time must be"),
        (["--name", "a%j", *TRAIN], "--name must be"),
        (["--nodes", "0", *TRAIN], "at least 1"),
        (["--", "minutiae", ".", "--out", "found"], "one process's work"),
        (["--extra=--nonsense", "--", "embed", ".", "--out=o.npz"], "sbatch refused"),
        ([*TRAIN, "--data", "."], "holds no prepared shards"),
        (["--gpu-type=h1000", *TRAIN], "Did you mean 'h100'"),
        (["--gpu-type=h100-8", *TRAIN], "must name one GPU"),
        (["--gpu-type=v6e", *TRAIN], "must name one GPU"),
        (["--gpu-type=h100", "--gpus-per-node=0", *TRAIN], "needs --gpus-per-node"),
    ],
)
def test_a_mistake_starts_nothing(fakes, words, message):
    assert message in fakes.launch(*SLURM, *words, status=2).err
    assert not fakes.starts()
