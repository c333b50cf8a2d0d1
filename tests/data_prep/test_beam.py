"""Only Beam's FnApiRunner runs here. `submitted` takes the place of every other."""

import json
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fake_buckets import on_disk

import fpvit
from fpvit.cli.main import main
from fpvit.data.dataset import UNFINISHED, Dataset
from fpvit.data_prep import beam as beam_tasks
from fpvit.data_prep import preparation
from fpvit.front_ends import sources
from tests.support import SMALL_CANVAS, flags, touch

DATAFLOW = ["runner=DataflowRunner", "extra_package=fpvit.whl"]


def prepare(source, out, *beam_options, beam=True):
    return fpvit.prepare(
        source, out, canvas=SMALL_CANVAS, workers=1, beam=beam, beam_options=beam_options
    )


def assert_same(shards, expected):
    assert shards.document == expected.document
    assert shards.labels == expected.labels
    np.testing.assert_equal(shards.read(range(len(shards))), expected.read(range(len(expected))))


@pytest.fixture
def two_shards(few):
    """Two prints in each, the first of them filled up with broken files."""
    return touch(few, *(f"000001_x{index:02d}.png" for index in range(30)))


@pytest.fixture(autouse=True)
def submitted(monkeypatch):
    """The pipelines that were made, each with the options that it was given as `given`."""
    import apache_beam as beam  # Slow to import, so not while tests are collected.
    from apache_beam.options.pipeline_options import PipelineOptions

    def local(options):
        given = options.get_all_options(retain_unknown_options=True)
        local = given["runner"] == "FnApiRunner"
        made.append(real("FnApiRunner", options if local else PipelineOptions([])))
        made[-1].given = given
        return made[-1]

    made, real = [], beam.Pipeline
    monkeypatch.setattr(beam, "Pipeline", local)
    return made


@pytest.fixture
def no_job(monkeypatch):
    """A job that ends without having done anything, as a cancelled one does."""
    from apache_beam.pipeline import Pipeline

    class Cancelled:
        def wait_until_finish(self):
            return "CANCELLED"

    monkeypatch.setattr(Pipeline, "run", lambda _: Cancelled())


def test_beam_writes_the_local_shards_even_if_bundles_repeat(two_shards, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = prepare("few", "local", beam=False)
    line = ["prepare", "few", "--out=beam", "--workers=1", *flags(vars(SMALL_CANVAS), "canvas")]
    assert main([*line, "--beam", "--beam-option", "direct_runner_bundle_repeat=1"]) == 0
    assert_same(Dataset("beam"), expected)
    assert (len(expected), len(expected.failed), len(expected.document["files"])) == (4, 30, 4)
    assert not (tmp_path / "beam" / UNFINISHED).exists()


def test_beam_synthesises_the_local_shards_and_extends_them(bucket, tmp_path):
    wanted = {"canvas": SMALL_CANVAS, "places": True, "impressions": 1, "workers": 1}
    for fingers in (1, 2):
        expected = fpvit.synthesize_shards(tmp_path / "local", fingers=fingers, **wanted)
        fpvit.synthesize_shards(bucket, fingers=fingers, beam=True, **wanted)
    assert_same(Dataset(on_disk(bucket)), expected)


def test_a_manifest_with_own_minutiae_and_a_missing_file(few, tmp_path):
    (few / "a.xyt").write_text("180 200 45 90\n170 220 0 50\n200 190 0 50\n")
    rows = ["000001_1.png,é,510,a.xyt", "000001_2.png,é,,absent.xyt", "absent.png,b,,"]
    (few / "list.csv").write_text("\n".join(["path,finger,ppi,minutiae", *rows]))
    options = fpvit.ListingOptions(minutiae_format="xyt")
    local, beam = (
        fpvit.prepare(few / "list.csv", tmp_path / str(beam), options=options, beam=beam)
        for beam in (False, True)
    )
    assert_same(beam, local)
    assert (len(beam), len(beam.failed)) == (1, 2)


@pytest.mark.parametrize("beam_first", [True, False])
def test_beam_and_a_local_run_finish_each_others_work(beam_first, two_shards, bucket, monkeypatch):
    def only(finger):
        def load(source, *more):
            if source.name.startswith(finger):
                return real(source, *more)
            raise MemoryError("the machine is lost")

        monkeypatch.setattr(sources, "load_print", load)

    real = sources.load_print
    only("000001")
    # Beam takes the shards in any order, so its attempt at the second is put last.
    monkeypatch.setattr("apache_beam.Reshuffle", in_order)
    with pytest.raises(fpvit.InputError if beam_first else MemoryError, match="machine is lost"):
        prepare(two_shards, bucket, beam=beam_first)
    only("000002")
    prepare(two_shards, bucket, beam=not beam_first)
    names = [record["name"] for record in Dataset(on_disk(bucket)).read(range(4))]
    assert names == [b"000001_1", b"000001_2", b"000002_1", b"000002_2"]


def in_order():
    import apache_beam as beam

    return beam.Map(str)


@pytest.mark.usefixtures("no_job")
def test_attempts_at_one_shard_may_overlap_or_come_late(few, tmp_path, monkeypatch):
    def in_step(*arguments):
        together.wait()
        return real(*arguments)

    expected, out = prepare(few, tmp_path / "local", beam=False), tmp_path / "out"
    with pytest.raises(fpvit.InputError, match=r"ended as CANCELLED with 1 shard\(s\) unwritten"):
        prepare(few, out)
    (task,) = json.loads((out / UNFINISHED / "tasks.json").read_text())
    real, together = sources.load_print, threading.Barrier(2, timeout=60)
    monkeypatch.setattr(sources, "load_print", in_step)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(beam_tasks.run_task, [task, task], [1, 1]))
    monkeypatch.setattr(sources, "load_print", None)  # No more is needed.
    beam_tasks.run_task(task, 1)
    assert_same(prepare(few, out), expected)


@pytest.mark.usefixtures("no_job")
def test_a_worker_records_no_failure_that_is_its_own(few, tmp_path, monkeypatch):
    def deny(*_, **__):
        raise PermissionError(13, "Permission denied")

    def refused(message):
        with pytest.raises(fpvit.InputError, match=message):
            beam_tasks.run_task(str(work / "fpvit-train.array_record-00000-of-00001.task"), 1)
        assert not list(work.parent.glob("*.array_record*"))

    work = tmp_path / "out" / UNFINISHED
    refused(r"cannot see .*00001\.task")
    with pytest.raises(fpvit.InputError, match="unwritten"):
        prepare(few, tmp_path / "out")
    monkeypatch.setattr("PIL.Image.open", deny)
    refused("could not read 000001_1.*Permission denied")
    (few / "000002_1.png").unlink()
    refused(r"cannot see .*000002_1\.png")
    monkeypatch.setattr(beam_tasks, "__version__", "0.0.1")
    refused("A worker has fpvit 0.0.1")


@pytest.mark.usefixtures("no_job")
def test_the_graph_spreads_the_shards_and_does_not_grow_with_them(tmp_path, submitted):
    for name, count in (("a", 2), ("b", 600)):
        touch(tmp_path / name, *(f"{finger}_1.png" for finger in range(count)))
        with pytest.raises(fpvit.InputError, match="unwritten"):
            prepare(tmp_path / name, tmp_path / f"{name}_out")
    assert len(json.loads((tmp_path / "b_out" / UNFINISHED / "tasks.json").read_text())) == 19
    small, large = (pipeline.to_runner_api() for pipeline in submitted)
    assert abs(large.ByteSize() - small.ByteSize()) < 200
    steps = large.components.transforms
    order = [steps[step] for step in steps[large.root_transform_ids[0]].subtransforms]
    assert order[-2].spec.urn == "beam:transform:reshuffle:v1"
    assert set(order[-1].inputs.values()) == set(order[-2].outputs.values())


def test_options_reach_dataflow(few, bucket, submitted):
    shutil.copytree(few, on_disk(f"{bucket}/few"))
    given = [*DATAFLOW, "--max_num_workers=40", "labels=team=a b", "no_use_public_ips"]
    line = ["prepare", f"{bucket}/few", "--out", f"{bucket}/out"]
    assert main([*line, *(f"--beam-option={option}" for option in given)]) == 0
    expected = {
        "runner": "DataflowRunner",
        "extra_packages": ["fpvit.whl"],
        "max_num_workers": 40,
        "labels": ["team=a b"],
        "use_public_ips": False,
        "save_main_session": False,
    }
    assert {key: submitted[0].given[key] for key in expected} == expected
    assert len(Dataset(on_disk(f"{bucket}/out")).read(range(4))) == 4


@pytest.mark.usefixtures("no_job")
@pytest.mark.parametrize("runner", ["FlinkRunner", "spark"])
def test_a_job_servers_own_options_pass_with_a_warning(runner, few, tmp_path, submitted, caplog):
    with pytest.raises(fpvit.InputError, match="unwritten"):
        prepare(few, tmp_path / "out", f"runner={runner}", "its_own=7")
    assert (submitted[0].given["runner"], submitted[0].given["its_own"]) == (runner, "7")
    assert "no option 'its_own'" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["runer=DataflowRunner"], "no option 'runer'. The nearest is 'runner'"),
        ([*DATAFLOW, "max-num-workers=9"], "nearest is 'max_num_workers'"),
        (["runner=DataflwRunner"], "Did you mean 'DataflowRunner'"),
        (["direct_num_workers=many"], "invalid int value: 'many'"),
        (["project"], "--project: expected one argument"),
        (["--runner DataflowRunner"], "as NAME=VALUE"),
        (["runner=dataflow"], "workers need fpvit"),
        (DATAFLOW, "workers cannot see .*out"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(options, message, few, tmp_path):
    with pytest.raises(fpvit.InputError, match=message):
        prepare(few, tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()


def test_dataflow_is_not_given_local_images(few, bucket):
    with pytest.raises(fpvit.InputError, match=r"workers cannot see .*000001_1\.png"):
        prepare(few, bucket, *DATAFLOW)


def test_a_missing_extra_is_named(few, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "apache_beam", None)
    monkeypatch.delitem(sys.modules, "fpvit.data_prep.beam", raising=False)
    with pytest.raises(fpvit.InputError, match=r"pip install \"\.\[beam\]\""):
        preparation.prepare(few, tmp_path / "out", beam=True)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["multi_processing", "multi_threading"])
def test_several_workers_from_bucket_to_bucket(mode, two_shards, bucket, tmp_path):
    shutil.copytree(two_shards, on_disk(f"{bucket}/few"))
    prepare(f"{bucket}/few", f"{bucket}/out", f"direct_running_mode={mode}", "direct_num_workers=2")
    made, local = (
        Dataset(on_disk(f"{bucket}/out")),
        prepare(two_shards, tmp_path / "out", beam=False),
    )
    assert made.identity == local.identity
    np.testing.assert_equal(made.read(range(4)), local.read(range(4)))


def test_several_workers_do_not_each_open_the_accelerator(monkeypatch):
    monkeypatch.setenv(sources.SETTING, "devices")
    beam_tasks.BeamJob([])
    with pytest.raises(fpvit.InputError, match="each of Beam's workers"):
        beam_tasks.BeamJob(["direct_num_workers=2"])
