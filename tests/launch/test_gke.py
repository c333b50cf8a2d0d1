import shlex

import pytest

GKE = shlex.split(
    "gke --name run-1 --cluster mine --zone us-east5-b --accelerator-type v6e-16 "
    "--image us-docker.pkg.dev/p/r/fpvit:1"
)
TRAIN = ["--", "train", "--config=tiny", "--data", "gs://b/data", "--workdir", "gs://b/run"]


def test_arguments_pass_yaml_kubernetes_and_bash_as_the_dry_run_shows(fakes, awkward):
    printed = fakes.launch(*GKE, "--max-restarts", 3, "--dry-run", "--", *awkward).out
    assert not fakes.calls()
    done = fakes.launch(*GKE, "--max-restarts", 3, "--", *awkward)
    assert fakes.calls("--max-restarts=3") == [shlex.split(printed)]
    assert fakes.words() == ["embed", "--distributed", *awkward[1:]]
    assert done.out == "run-1\n"
    assert "xpk workload delete --workload=run-1 --cluster=mine --zone=us-east5-b" in done.err


def test_a_config_file_travels_and_fpvit_is_the_process_that_xpk_signals(fakes, tmp_path):
    text = "def get_config():\n    return {'seed': len(\"$$ 5% größe\")}\n"
    (tmp_path / "mine.py").write_text(text)
    fakes.job('cp "${3#--config=}" config; echo $$ > own')
    fakes.launch(*GKE, *TRAIN[:2], "--config=mine.py", *TRAIN[3:])
    container = fakes.root / "container"
    assert (container / "config").read_text() == text
    assert (container / "own").read_text() == (container / "pid").read_text()


def test_a_launch_says_what_the_preemption_of_a_spot_node_costs(fakes):
    said = fakes.launch(*GKE, "--dry-run", *TRAIN, "--config.checkpoint_minutes=4").err
    assert "at most 15 seconds" in said and "saves every 4 minutes" in said
    said = fakes.launch(*GKE, *TRAIN, "--config.checkpoint_minutes=0").err
    assert "no timed saves" in said and fakes.calls("--max-restarts=10")


def test_mounted_storage_allows_disk_paths(fakes):
    fakes.launch(*GKE, "--extra=--storage=disk", *TRAIN, "--workdir=/mnt/run", "--distributed")
    assert fakes.words() == [*TRAIN[1:], "--workdir=/mnt/run", "--distributed"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*TRAIN, "--workdir=/run"], "Give a gs:// path"),
        (
            [
                "--accelerator-type=tpu7x-2x2x2",
                "--zone=us-central1-c",
                *TRAIN,
                "--config.batch_size=8",
            ],
            "among 16 devices",
        ),
        (["--extra=--num-slices=3", *TRAIN, "--config.batch_size=32"], "among 48 devices"),
        (["--image=x; touch ran", *TRAIN], "--image must be"),
        (["--name=Run_1", *TRAIN], "--name must be"),
        (["--", "export", "--format=bundle", "--out=gs://b/m"], "one process's work"),
        ([], "Give the command"),
        (["--extra=--nonsense", *TRAIN], "xpk ended with status 2"),
    ],
)
def test_a_mistake_starts_nothing(fakes, words, message):
    assert message in fakes.launch(*GKE, *words, status=2).err
    assert not fakes.starts("")
