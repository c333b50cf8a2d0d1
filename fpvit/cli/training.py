"""Defines the commands that train models, and the one that exports them."""

import json
import logging
from argparse import Action, ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

import fpvit
from fpvit.base.errors import InputError, convert
from fpvit.base.terminal import columns
from fpvit.cli import flags
from fpvit.cli.flags import as_json, command, flag, group, on_or_off, out, repeatable

_log = logging.getLogger(__name__)

_MINUTES = flag(
    "--minutes M",
    "pause after about this many minutes, with exit status 75; run again to resume",
    type=float,
)
_STAGE = group(
    flag(
        "--stage DIR",
        "keep a copy of the shards in this local folder (default: shards in a bucket get a "
        "temporary copy if there is room)",
    ),
    flag(
        "--no-stage",
        "read the shards where they are, even in a bucket",
        dest="stage",
        action="store_const",
        const=False,
    ),
    exclusive=True,
)


class _LastWins(Action):
    """Lets a later --data replace an earlier one, and says so in case a mixture was meant."""

    def __call__(self, _: ArgumentParser, options: Namespace, folders: Any, *__: Any) -> None:
        if options.data:
            _log.warning("Only the last --data counts. To mix data sets, write --data A B.")
        options.data = folders


@command(
    out("DIR", "an empty folder for the prints, the model and the report"),
    flags.WORKERS,
    trains=True,
    plugins=False,
)
def quickstart(out: str, workers: int | None) -> None:
    """Synthesise prints, train a small model and evaluate it, in a few minutes and with no data."""
    from fpvit.evaluation.tables import summary_text

    print(summary_text(fpvit.quickstart(out, workers=workers)))
    print(f"\nModel:  {out}/run\nReport: {out}/report/report.html")


@command(
    flag(
        "--config NAME|FILE",
        "a preset, such as vit_cpu, or a .py file (default: that of the run in --workdir)",
    ),
    flag(
        "--data DIR",
        "the shards to train on, from 'fpvit prepare'; give several folders to mix them",
        required=True,
        nargs="+",
        action=_LastWins,
    ),
    flag(
        "--mix W",
        "a weight for each folder, which sets its share of a batch (default: its size)",
        type=float,
        nargs="+",
    ),
    flag("--workdir DIR", "the folder for the run's checkpoints, logs and model", required=True),
    flag(
        "--init-from M",
        "start from the weights of a model, or from published ones (hf:NAME or a folder)",
    ),
    flag(
        "--fold K",
        "hold out the test subjects of this cross-validation fold, counting from 0",
        type=int,
    ),
    flag(
        "--validate DATA",
        "other labelled images or shards to score at every checkpoint; the log names each set by "
        "its folder, and --config.validation.best_by=NAME lets one choose the model",
        nargs="+",
        action="extend",
        default=[],
    ),
    repeatable(
        "--sweep KEY=A,B",
        "train with each of these values, in a folder of --workdir each; repeat it for every "
        "combination, or write KEY,KEY=A:A,B:B for keys that change together",
    ),
    flag("--dry-run", "check the run and print its parameters, FLOPs and memory, without training"),
    flag(
        "--for DEVICE",
        "with --dry-run: check for other hardware, such as h100, t4, a100-8 or v6e-16",
        dest="for_device",
    ),
    flag("--save-program FILE", "with --dry-run: write the training step as StableHLO text"),
    flag("--save-compiled FILE", "with --dry-run: write the compiled step as optimised HLO text"),
    flag(
        "--show-batch", "draw one batch as the network sees it, in WORKDIR/batch; it shows prints"
    ),
    flag("--profile", "profile five training steps, for viewing in TensorBoard"),
    _STAGE,
    flags.HOSTS,
    settings="config",
    trains=True,
)
def train(**given: Any) -> None:
    """Train a network on shards, using all devices. The same command resumes a stopped run.

    --config.KEY=VALUE overrides a key, as in --config.total_steps=2000 or
    --config.optimizer.learning_rate=3e-4. With more total_steps, a finished run goes on.
    """
    import jax

    from fpvit.base.hosts import is_writer
    from fpvit.inference.runs import describe_sweep

    if given["for_device"]:  # This opens no device, and JAX's CUDA plug-in then looks for none.
        jax.config.update("jax_platforms", "cpu")
    folder = fpvit.train(**given)
    if not given["dry_run"] and is_writer():
        print(describe_sweep(folder) if given["sweep"] else flags.model_summary(folder))


@command(
    flag(
        "data DATA",
        "labelled images or shards from your sensor: 100 prints at least, and better 500",
    ),
    flags.model("the model to adapt"),
    out("DIR", "the folder for the new model and its report"),
    as_json("print the report as JSON"),
    flags.LISTING,
    settings="config",
    trains=True,
)
def adapt(as_json: bool, **given: Any) -> None:
    """Adapt a model to your sensor, and say whether it helped. The same command resumes.

    --config.KEY=VALUE overrides a training key, as in --config.total_steps=300.
    """
    result = fpvit.adapt(**flags.with_listing(given))
    print(json.dumps(result.report, indent=1) if as_json else result)


@command(
    flag("--config NAME", "the recipe to follow: v3, vit1, v2 or front_end", required=True),
    flag(
        "--real DATA",
        "labelled real images, which set the thresholds; all but vit1 learn from half of them",
    ),
    flag("--workdir DIR", "the folder for the data, the runs and the model", required=True),
    _MINUTES,
    flags.LISTING,
    settings="config",
    trains=True,
)
def recipe(**given: Any) -> int:
    """Make a whole model in the way that the packaged ones were made. The same command resumes.

    --config.KEY=VALUE overrides a key, as in --config.synthetic.fingers=5000 or
    --config.minutiae_transformer.train.total_steps=2000.
    """
    bundle = fpvit.run_recipe(**flags.with_listing(given))
    if bundle is None:
        return _paused()
    if bundle.is_file():
        print(f"The front end's weights are in {bundle}")
    else:
        print(flags.model_summary(bundle))
    return 0


@command(
    flag(
        "--config NAME|FILE",
        "the experiment to run: paper, small or a .py config file",
        required=True,
    ),
    flag(
        "--pretrain DATA",
        "the images or shards to pretrain on, such as PrintsGAN (default: synthetic prints)",
    ),
    flag(
        "--finetune DATA",
        "the images or shards to fine-tune and test on, such as NIST SD 302",
        required=True,
    ),
    flag("--workdir DIR", "the folder for the shards, the runs and the results", required=True),
    flag(
        "--models NAME",
        "the networks to train, among vit, vit_concat, resnet50 and deepprint (default: all)",
        nargs="+",
    ),
    flag(
        "--folds K", "the cross-validation folds to run, counting from 0 (default: all)", nargs="+"
    ),
    repeatable(
        "--scores CSV",
        "another matcher's scores on the --finetune prints, to compare with; repeatable",
    ),
    flag("--distractors DATA", "prints of other people, to enlarge the gallery"),
    repeatable(
        "--init-from NAME=M",
        "start a network's pretraining from these weights, as in "
        "resnet50=hf:timm/resnet50.a1_in1k; repeatable",
    ),
    flag("--show-prints", "show real prints, which are personal data, in the report"),
    flag(
        "--dry-run",
        "check the arguments and list the remaining runs with their cost, without training",
    ),
    _MINUTES,
    _STAGE,
    flags.LISTING,
    flags.HOSTS,
    settings="config",
    trains=True,
)
def reproduce(**given: Any) -> int:
    """Train and test all the paper's networks, and write its tables. The same command resumes.

    --layout to --minutiae-format describe the --finetune images. --config.KEY=VALUE overrides a
    key, as in --config.train.batch_size=512 or --config.pretrain.epochs=20.
    """
    results = fpvit.reproduce(**flags.with_listing(given | chosen_runs(given)))
    if results is None:
        return 0 if given["dry_run"] else _paused()
    from fpvit.training.paper.report import verification

    table = verification(results)
    print(columns(table.text_rows()), table.note, sep="\n\n")
    print(f"\nAll tables and figures: {given['workdir']}/results/report.html")
    return 0


@command(
    flag(
        "--model M",
        "the model to export: WORKDIR/checkpoints/STEP, a gallery, "
        f"{flags.ANY_MODEL} {flags.DEFAULT_MODEL}",
    ),
    flag(
        "--format F",
        "the format to write: onnx, stablehlo, savedmodel, litert, timm or bundle (default: onnx, "
        "unless --out ends in .stablehlo or .tflite)",
    ),
    out("PATH", "the file to write, or the folder for savedmodel, timm and bundle"),
    on_or_off(
        "--pixels",
        "make the graph take whole 500 ppi images, and give a quality too, or else canvases "
        "(default: images whenever the model allows it)",
    ),
    flag(
        "--size WxH",
        "the one size of image to take, in pixels at 500 ppi; litert needs it, and savedmodel "
        "allows it",
    ),
    flag(
        "--weights TYPE",
        "float16 or int8 makes a litert file smaller, and less exact (default: float32)",
        default="float32",
    ),
    flag(
        "--matcher",
        "give templates too, and write a second graph that decides on pairs as 'compare' does",
    ),
    flag("--member N", "export only this network of a fused model, counting from 1", type=int),
)
def export(**given: Any) -> None:
    """Write a model for other programs, with a list of its inputs and test data to check it by."""
    from fpvit.inference.export_manifest import describe_export

    print(describe_export(fpvit.export(**given)))


def chosen_runs(given: Mapping[str, Any]) -> dict[str, Any]:
    """Parses --models, --folds and --init-from of `reproduce`. Commas may separate the items."""
    if not all("=" in start for start in given["init_from"]):
        raise InputError("--init-from takes NAME=M, as in resnet50=hf:timm/resnet50.a1_in1k")
    models, folds = (" ".join(given[name] or []).replace(",", " ") for name in ("models", "folds"))
    return {
        "models": models.split(),
        "folds": [convert("--folds", fold, int) for fold in folds.split()],
        "init_from": dict(start.split("=", 1) for start in given["init_from"]),
    }


def _paused() -> int:
    """Tells the user that the command has paused, and returns the exit status for that."""
    print("Paused. The same command goes on from here.")
    return 75  # This is EX_TEMPFAIL, which means "try again".
