"""Train a network on shards, using all devices. The same command resumes a stopped run."""

import logging
from argparse import Action, ArgumentParser, Namespace
from typing import Any

import fpvit
from fpvit.cli.arguments import add_stage, print_model
from fpvit.cli.host_flags import add_hosts

_log = logging.getLogger(__name__)


class _LastWins(Action):
    """Lets a later --data replace an earlier one, and says so in case a mixture was meant."""

    def __call__(self, _: ArgumentParser, options: Namespace, folders: Any, *__: Any) -> None:
        if options.data:
            _log.warning("Only the last --data counts. To mix data sets, write --data A B.")
        options.data = folders


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        required=True,
        metavar="NAME|FILE",
        help="the training config: a preset, such as tiny, or a .py file",
    )
    parser.add_argument(
        "--data",
        required=True,
        nargs="+",
        action=_LastWins,
        metavar="DIR",
        help="the shards to train on, from 'fpvit prepare'; give several folders to mix them",
    )
    parser.add_argument(
        "--mix",
        type=float,
        nargs="+",
        metavar="W",
        help="a weight for each folder, which sets its share of a batch (default: its size)",
    )
    parser.add_argument(
        "--workdir",
        required=True,
        metavar="DIR",
        help="the folder for the run's checkpoints, logs and model",
    )
    parser.add_argument(
        "--init-from",
        metavar="M",
        help="start from the weights of a model, or from published ones (hf:NAME or a folder)",
    )
    parser.add_argument(
        "--fold",
        type=int,
        metavar="K",
        help="hold out the test subjects of this cross-validation fold, counting from 0",
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="check the run and print its parameters, FLOPs and memory, without training",
    )
    parser.add_argument(
        "--for",
        dest="for_device",
        metavar="DEVICE",
        help="with --dry-run: check for other hardware, such as h100, t4, a100-8 or v6e-16",
    )
    parser.add_argument(
        "--save-program",
        metavar="FILE",
        help="with --dry-run: write the training step as StableHLO text",
    )
    parser.add_argument(
        "--profile",
        action="store_true",
        help="profile five training steps, for viewing in TensorBoard",
    )
    add_stage(parser)
    add_hosts(parser)
    parser.set_defaults(settings_group="config")
    parser.epilog = (
        "--config.KEY=VALUE overrides a key, as in --config.total_steps=2000 or "
        "--config.optimizer.learning_rate=3e-4."
    )


def run(options: Namespace) -> None:
    from fpvit.base.hosts import is_writer

    bundle = fpvit.train(
        options.config,
        options.data,
        options.workdir,
        overrides=options.settings,
        mix=options.mix,
        init_from=options.init_from,
        fold=options.fold,
        stage=options.stage,
        profile=options.profile,
        dry_run=options.dry_run,
        for_device=options.for_device,
        save_program=options.save_program,
    )
    if not options.dry_run and is_writer():
        print_model(bundle)
