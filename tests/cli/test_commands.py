import argparse
import asyncio
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import typing
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from fake_buckets import on_disk
from jax.experimental.compilation_cache import compilation_cache

import fpvit
from fpvit.base.arguments import checked
from fpvit.cli.main import cache_programs, main
from fpvit.cli.parser import WORK_COMMANDS
from tests.support import FPVIT, ON_CPU, PLAIN_RUN, SMALL_RUN, flags

TESTS = Path(__file__).parents[1]
PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
TRAIN = "train --config a --data b --workdir c"
# These commands call a function that has another name, or a method of the gallery.
CALLED = {"template": "write_templates", "minutiae": "write_minutiae", "recipe": "run_recipe"}
CALLED |= {name: f"Gallery.{name}" for name in ("enroll", "search", "verify", "duplicates")}
CALLED |= {"embed": "Embedder.embed"}


@pytest.fixture
def call(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        out, err = capsys.readouterr()
        assert not (status and out)
        return " ".join((err if status else out).split())

    return call


def test_every_command_in_turn(call):
    call("synthesize", "--fingers", 4, "--impressions", 2, "--out", "my prints")
    call("minutiae", "my prints", "--out", "my prints", "--format", "iso", "--overlay")
    assert "prints 8, such as 000001_1 of finger 000001" in call("info", "my prints")
    assert "368 x 416 px at 500 ppi (header)" in call("info", "my prints/000001_1.png")
    own = ["--minutiae", "my prints", "--minutiae-format", "iso"]
    summary = call("prepare", "my prints", "--out", "shards", *own, "--canvas.size_px", 32)
    assert "prints 8 fingers 4 impressions 2 a finger" in summary
    assert "(iso)" in summary
    assert "skipped" not in summary
    assert call("info", "shards") == summary
    call("train", "--config", "tiny", "--data", "shards", "--workdir", "run", *flags(PLAIN_RUN))
    assert re.search("last logged step=6 .* size_px=32", call("info", "run"))
    assert "System EER" in call("evaluate", "my prints", "--model", "run", "--out", "report")
    assert (
        json.loads(Path("report/metrics.json").read_text())["systems"]["run"]["genuine_pairs"] == 4
    )
    call("embed", "my prints", "--model", "run/model", "--out", "new/vectors.npz")
    assert np.load("new/vectors.npz")["embeddings"].shape == (8, 24)
    assert "devices 8 x cpu" in call("info")


@pytest.mark.slow
def test_the_main_job_on_real_prints(call, real_data):
    summary = call("prepare", real_data / "minex", "--out", "minex")
    assert "prints 396 fingers 198 of 25 subjects impressions 2 a finger" in summary
    as_on_a_tpu = flags(SMALL_RUN | {"precision": "bfloat16", "resampling": "matmul"})
    call("train", "--config", "vit_concat", "--data", "minex", "--workdir", "run", *as_on_a_tpu)
    call("evaluate", real_data / "fvc/FVC2002_DB1_B", "--model", "run", "--out", "report")
    system = json.loads(Path("report/metrics.json").read_text())["systems"]["run"]
    assert (system["genuine_pairs"], system["impostor_pairs"], system["failed"]) == (280, 2880, {})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("prepare absent --out x", "absent: no such file or folder"),
        ("prepare . --out x", "Found no labelled prints"),
        ("prepare {prints} --out a_file", "a_file"),
        ("prepare {prints} --out x --workers 0", "--workers must be at least 1"),
        ("prepare {prints} --out x --canvas.window=1", "Did you mean 'window_px'"),
        ("prepare {shards} --out x", "holds shards already"),
        ("prepare {prints} --out https://localhost/x", "must be a local path"),
        ("synthesize --fingers 0 --impressions 1 --out x", "Ask for 1 to"),
        ("minutiae {prints} --out x --format ansi", "Unknown output format"),
        ("minutiae {prints} --out x --model absent", "absent holds no model weights"),
        ("minutiae {prints} --out x --ppi 72", "not between 200 and 5000"),
        ("train --config tiny --data {shards} --workdir x --config.step=1", "Unknown config key"),
        ("train --config tiny --data {shards} --workdir x --config.seed", "needs a value"),
        ("train --config tiny --data {shards} --workdir x --config.loss.kind=arc", "loss.kind"),
        ("embed {prints} --model absent --out x.npz", "absent holds no model weights"),
        ("embed {prints} --model {run} --out x.csv", "ends in .npz"),
        ("embed a_file --model {run} --out x.npz", "a_file: not a PNG"),
        ("evaluate --out x", "Give DATA"),
        ("evaluate {prints} --rerank --minutiae-only --out x", "not both"),
        ("evaluate {shards} --out x", "do not fit the model v3"),
        ("score {prints}/000001_1.png --out x.csv", "takes two prints"),
        ("evaluate {prints} --model ./v1 --out x", "v1 holds no model weights"),
        ("embed {prints} --model default --out x.npz", "Give a name (v1, v2, v3, vit1)"),
        ("score {prints} --out x.txt", "ends in .csv"),
        ("compare {prints} {prints}", "is a folder"),
        ("compare a_file a_file", "a_file: not a PNG"),
        ("compare a_file a_file --far 5", "--far is a fraction"),
        ("compare a_file a_file --far 1e-9", "only for rates from"),
        ("compare a_file a_file --model {run} --far 0.01", "fpvit calibrate"),
        ("calibrate {prints} --out {run}/model", "holds a model already"),
        ("calibrate {prints} --out .", "holds files that are not a model"),
        ("fuse --model {run} --out x", "at least twice"),
        ("fuse --model {run} --model {run} --out x", "given twice"),
        ("fuse --model {run} --model v1 --out x", "share one canvas"),
        ("fuse --model {run} --model v1 --weight 1 --out x", "one --weight"),
        ("recipe --config frontend --workdir x", "Did you mean 'front_end'"),
        (
            "recipe --config v2 --workdir x --config.minutiae_transformer.train.batch_size=0",
            "above 0",
        ),
        ("synthesize --fingers 1 --impressions 1 --wear 2 --out x", "from 0 to 1"),
        ("evaluate --scores a_file --out x", "a_file has no header"),
        ("evaluate {shards} --model {run} --ppi 600 --out x", "Give those options to"),
        ("enroll . {prints}", "a gallery is one file"),
        ("enroll a_file {prints}", "not an fpvit gallery"),
        ("enroll g.db {prints} --model {run} --id=", "An id is text"),
        ("search absent.db {prints} --model {run}", "no gallery at absent.db"),
        ("search stored.db {prints} --top 0", "from 1 to 1,000"),
        ("search stored.db {prints} --fpir 0.1 --threshold 1", "not both"),
        ("quickstart --out {prints}", "Choose an empty folder"),
        ("embed {prints} --out x.npz --num-processes 2 --process-id 0", "go together"),
        ("embed {prints} --out x.npz --local-device-ids 0", "needs --coordinator"),
        ("compare a_file a_file --config.seed=1", "takes no --config.KEY"),
        ("remove absent.db a", "no gallery at absent.db"),
        ("info --ids", "Give its path"),
        ("export --format onxx --out x", "Did you mean 'onnx'"),
        ("export --format onnx --out .", "is a folder. Name a file"),
        ("export --format onnx --out a_file", "is there, and no export"),
        ("export --format bundle --out {run}/model", "holds a model already"),
        ("export --format bundle --out x --model absent", "absent holds no model weights"),
        ("export --format stablehlo --out x --member 3 --model v1", "from 1 to 2"),
        ("export --format stablehlo --out x --member 1 --model {run}", "for fused models"),
        ("info absent", "no such file or folder"),
    ],
)
def test_a_mistake_gives_a_message_and_status_2(line, message, call, prints, shards, run):
    Path("a_file").write_text("text")
    shutil.copy(TESTS / "stored/v1/gallery.db", "stored.db")
    arguments = [word.format(prints=prints, shards=shards.path, run=run) for word in line.split()]
    assert message in call(*arguments, status=2)


def test_info_describes_what_lies_in_a_bucket(call, run, prints, bucket):
    shutil.copytree(run, on_disk(f"{bucket}/run"))
    shutil.copytree(prints, on_disk(f"{bucket}/prints"))
    assert re.search("last logged step=6 .* network vit", call("info", f"{bucket}/run"))
    assert call("info", f"{bucket}/prints") == call("info", prints)
    assert "at 500 ppi" in call("info", f"{bucket}/prints/000001_1.png")


class Called(Exception):
    """Ends a command at its call of the public function."""


def stop(*arguments, **keywords):
    raise Called(arguments, keywords)


@pytest.mark.parametrize(
    "command",
    [one for one in WORK_COMMANDS if one.name not in ("info", "remove")],
    ids=lambda one: one.name,
)
def test_a_command_gives_its_function_only_what_it_takes(command, call, monkeypatch):
    command.flags(parser := argparse.ArgumentParser())
    line = [command.name]
    for action in parser._actions:
        values = {"gallery": "stored.db", "out": "a.npz" if command.name == "embed" else "a.csv"}
        if action.required:
            line += [*action.option_strings[:1], values.get(action.dest, "1")]
    shutil.copy(TESTS / "stored/v1/gallery.db", "stored.db")
    owner, _, name = CALLED.get(command.name, command.name).rpartition(".")
    holder = getattr(fpvit, owner) if owner else fpvit
    signature = inspect.signature(getattr(holder, name))
    monkeypatch.setattr(stop, "__signature__", signature, raising=False)
    monkeypatch.setattr(holder, name, checked(stop))
    with pytest.raises(Called) as called:
        call(*line)
    bound = signature.bind(*called.value.args[0], **called.value.args[1])
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            (keywords,) = typing.get_args(parameter.annotation)
            assert set(bound.arguments[parameter.name]) <= set(keywords.__annotations__)


@pytest.mark.parametrize(
    ("line", "settings", "expected"),
    [
        ("compare a b", {}, "false"),
        ("compare a b", {PREALLOCATE: "true"}, "true"),
        ("compare a b", {"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}, None),
        (TRAIN, {}, None),
        (f"{TRAIN} --dry-run", {}, "false"),
        ("launch slurm --name a --time 1 --gpus-per-node 1 -- info", {}, None),
    ],
)
def test_only_training_reserves_gpu_memory(line, settings, expected, call, monkeypatch):
    others = {name: value for name, value in os.environ.items() if "_CLIENT_" not in name}
    monkeypatch.setattr(os, "environ", others | settings)
    for function in ("fpvit.compare", "fpvit.train", "fpvit.cli.launchers.slurm.BatchJob"):
        monkeypatch.setattr(function, stop)
    with pytest.raises(Called):
        call(*line.split())
    assert os.environ.get(PREALLOCATE) == expected


@pytest.mark.filterwarnings("error")
def test_a_half_written_entry_of_the_compilation_cache_is_replaced(tmp_path, monkeypatch):
    def use(folder, size):
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_compilation_cache_max_size", size)
        compilation_cache.reset_cache()

    def start_and_compile(*numbers):
        cache_programs()
        folder, size = (os.environ[f"JAX_COMPILATION_CACHE_{n}"] for n in ("DIR", "MAX_SIZE"))
        use(folder, int(size))
        for number in numbers:
            assert float(jax.jit(lambda x, n=number: x + n)(np.float32(1))) == number + 1
        return {entry: entry.stat().st_size for entry in Path(folder).glob("*-cache")}

    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path)})
    before = jax.config.jax_compilation_cache_dir, jax.config.jax_compilation_cache_max_size
    try:
        cut, whole = start_and_compile(1, 2)
        cut.write_bytes(cut.read_bytes()[:99])
        cut.with_name(cut.name.removesuffix("cache") + "atime").unlink()
        assert list(start_and_compile()) == [whole]
        sizes = start_and_compile(1, 2)
        assert len(sizes) == 2 and sizes[cut] > 99
    finally:
        use(*before)


@pytest.mark.parametrize(
    ("fail", "is_logged"), [(ocp.StandardCheckpointHandler().metadata, False), (open, True)]
)
def test_orbaxs_writes_that_fail_after_the_first_are_not_logged(fail, is_logged, call, caplog):
    """On a full disk, it is a matter of timing whether one fails while asyncio cancels it."""

    async def write():
        try:
            await asyncio.sleep(60)
        finally:
            fail(epath.Path("missing"))

    async def save():
        task = asyncio.create_task(write())
        await asyncio.sleep(0)
        return task

    call("info", "missing", status=2)
    assert isinstance(asyncio.run(save()).exception(), FileNotFoundError)
    assert ("Traceback" in caplog.text) == is_logged


def test_help_imports_no_numerical_library():
    line = [sys.executable, "-X", "importtime", "-m", "fpvit", "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "quickstart" in done.stdout
    assert not re.search(r"\b(numpy|jax)\b", done.stderr)


@pytest.mark.slow
def test_a_short_command_keeps_its_programs_in_the_users_cache(prints, run, tmp_path):
    env = {name: value for name, value in ON_CPU.items() if "_CACHE_" not in name}
    env |= {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path)}
    line = [*FPVIT, "compare", *sorted(prints.glob("*.png"))[:2], "--model", run]
    subprocess.run(line, env=env, check=True)
    assert list(tmp_path.rglob("fpvit/compiled/jit__forward-*"))


def test_the_public_names_exist_and_are_documented():
    manual = (TESTS.parent / "docs/python.md").read_text()
    for name in fpvit.__all__:
        assert getattr(fpvit, name).__name__ == name
        assert f"`{name}" in manual
    for name in fpvit.plots.__all__:
        assert f"`{name}(" in manual
