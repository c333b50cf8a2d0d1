"""Train and test all the paper's networks, and write its tables. The same command resumes."""

from argparse import ArgumentParser, Namespace

import fpvit
from fpvit.base.errors import InputError, convert
from fpvit.cli.arguments import add_listing_options, add_minutes, add_stage, listing_options, paused
from fpvit.cli.host_flags import add_hosts


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--config",
        required=True,
        metavar="NAME|FILE",
        help="the experiment to run: paper, small or a .py config file",
    )
    add(
        "--pretrain",
        metavar="DATA",
        help="the images or shards to pretrain on, such as PrintsGAN (default: synthetic prints)",
    )
    add(
        "--finetune",
        required=True,
        metavar="DATA",
        help="the images or shards to fine-tune and test on, such as NIST SD 302",
    )
    add(
        "--workdir",
        required=True,
        metavar="DIR",
        help="the folder for the shards, the runs and the results",
    )
    add(
        "--models",
        nargs="+",
        metavar="NAME",
        help="the networks to train, among vit, vit_concat, resnet50 and deepprint (default: all)",
    )
    add(
        "--folds",
        nargs="+",
        metavar="K",
        help="the cross-validation folds to run, counting from 0 (default: all)",
    )
    add(
        "--scores",
        action="append",
        default=[],
        metavar="CSV",
        help="another matcher's scores on the --finetune prints, to compare with; repeatable",
    )
    add("--distractors", metavar="DATA", help="prints of other people, to enlarge the gallery")
    add(
        "--init-from",
        action="append",
        default=[],
        metavar="NAME=M",
        help="start a network's pretraining from these weights, as in "
        "resnet50=hf:timm/resnet50.a1_in1k; repeatable",
    )
    add(
        "--show-prints",
        action="store_true",
        help="show real prints, which are personal data, in the report",
    )
    add(
        "--dry-run",
        action="store_true",
        help="check the arguments and list the remaining runs with their cost, without training",
    )
    add_minutes(parser)
    add_stage(parser)
    add_listing_options(parser)
    add_hosts(parser)
    parser.set_defaults(settings_group="config")
    parser.epilog = (
        "--layout to --minutiae-format describe the --finetune images. --config.KEY=VALUE "
        "overrides a key, as in --config.train.batch_size=512 or --config.pretrain.epochs=20."
    )


def run(options: Namespace) -> int:
    if not all("=" in start for start in options.init_from):
        raise InputError("--init-from takes NAME=M, as in resnet50=hf:timm/resnet50.a1_in1k")
    results = fpvit.reproduce(
        options.config,
        options.finetune,
        options.workdir,
        pretrain=options.pretrain,
        models=_items(options.models),
        folds=[convert("--folds", fold, int) for fold in _items(options.folds)],
        scores=options.scores,
        distractors=options.distractors,
        init_from=dict(start.split("=", 1) for start in options.init_from),
        show_prints=options.show_prints,
        options=fpvit.ListingOptions(**listing_options(options)),
        overrides=options.settings,
        dry_run=options.dry_run,
        minutes=options.minutes,
        stage=options.stage,
        workers=options.workers,
    )
    if results is None:
        return 0 if options.dry_run else paused()
    from fpvit.base.terminal import columns
    from fpvit.training.paper.report import verification

    table = verification(results)
    print(columns(table.rows), table.note, sep="\n\n")
    print(f"\nAll tables and figures: {options.workdir}/results/report.html")
    return 0


def _items(words: list[str] | None) -> list[str]:
    """Splits the values of a flag, which spaces or commas may separate."""
    return " ".join(words or []).replace(",", " ").split()
