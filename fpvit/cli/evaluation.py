"""Defines the commands that measure models, set their thresholds and fuse them."""

from typing import Any

import fpvit
from fpvit.base.terminal import columns, printable
from fpvit.cli import flags
from fpvit.cli.flags import command, flag, on_or_off, out, repeatable

_LABELLED = "the labelled prints: shards, a folder or zip file of images, or a CSV manifest"
_MODELS = repeatable(
    "--model M", f"a model to use: {flags.ANY_MODEL}; repeatable {flags.DEFAULT_MODEL}"
)


@command(
    flag("data DATA", _LABELLED, nargs="?"),
    _MODELS,
    repeatable(
        "--scores CSV", "another matcher's scores, with the columns probe,gallery,score; repeatable"
    ),
    out("DIR", "the folder for metrics.json, report.html, and the tables, plots and curves"),
    flag(
        "--protocol all|fvc",
        "compare all pairs (the default), or those of the FVC competitions, which gives each FVC "
        "set a row beside published figures",
        default="all",
    ),
    flag("--pairs CSV", "compare only these pairs, in the columns probe,gallery"),
    flag(
        "--gallery DATA",
        "other labelled prints, against which each print of DATA is a probe",
        dest="gallery_data",  # To a launch, `gallery` is a file that the command may write.
    ),
    flag(
        "--no-pictures", "list the prints whose labels are in doubt, but write no pictures of them"
    ),
    flag(
        "--save-matrix",
        "also write the matrix of all scores as a .npy file, or a protocol's scores as CSV",
    ),
    flag(
        "--seed S",
        "the seed that chooses who is enrolled for the search metrics (default: 0)",
        type=int,
        default=0,
    ),
    flag(
        "--test-of RUN",
        "evaluate only the test subjects of this workdir, which was trained with --fold",
    ),
    flag("--fuse", "also evaluate the weighted mean of all the models' and files' scores"),
    flag("--fit DATA", "other labelled prints, on which to fit the weights of --fuse"),
    repeatable(
        "--fit-scores CSV",
        "a matcher's scores on the prints for fitting; give one for each --scores",
    ),
    flags.SCORING,
    flags.LISTING,
    flags.HOSTS,
)
def evaluate(model: list[str], gallery_data: str | None, no_pictures: bool, **given: Any) -> None:
    """Measure the error rates of models, or of other matchers' scores, on labelled prints."""
    from fpvit.evaluation.tables import summary_text

    given |= {"models": model, "gallery": gallery_data, "pictures": not no_pictures}
    print(summary_text(fpvit.evaluate(**flags.with_listing(given))))


@command(
    flag(
        "runs RUN",
        "a folder that 'fpvit evaluate' wrote, or a workdir, whose model is measured on the "
        "fingers that its run held out",
        nargs="+",
    ),
    flag("--out DIR", "the folder for the tables, the plots and their points"),
)
def tabulate(**given: Any) -> None:
    """Put several evaluations or training runs into one table and one plot."""
    print(fpvit.tabulate(**given))


@command(
    flag(
        "data DATA",
        f"{_LABELLED} (default: those that the run of the first --model held out)",
        nargs="?",
    ),
    _MODELS,
    out("FILE.html", "the page to write, which needs no server and no network"),
    flag("--pictures", "put pictures of the prints, which are personal data, into the page"),
    flag("--rerank", "also score with the local minutiae matcher, as 'fpvit compare' does"),
    flag(
        "--saliency N",
        "compute the saliency of a network that is no ViT for so many prints, those of the worst "
        "errors first (default: 300)",
        type=int,
        default=300,
    ),
    flag(
        "--max-prints N",
        "sample whole fingers from a set that has more prints than this (default: 2000)",
        type=int,
        default=2000,
    ),
    flag("--seed S", "the seed of that sample and of the map (default: 0)", type=int, default=0),
    flags.LISTING,
)
def explore(**given: Any) -> None:
    """Write a page on which to move a threshold, open the errors and mark wrong labels."""
    print(fpvit.explore(**flags.with_listing(given)))


@command(
    flags.PRINTS,
    _MODELS,
    out("DIR", "the folder for a picture of each print, and explanation.json"),
    flags.IMAGE_OPTIONS,
)
def explain(model: list[str], **given: Any) -> None:
    """Draw where each model looks on a print: saliency, and a ViT's attention."""
    found = fpvit.explain(models=model, **given)
    shares = {name: entry["share_of_print"] for name, entry in found["prints"].items()}
    rows = [["Share of the print used", *map(printable, next(iter(shares.values())))]]
    rows += [[printable(name), *map("{:.0%}".format, of.values())] for name, of in shares.items()]
    print(columns(rows))


@command(
    flag("data DATA", "labelled images or shards, of fingers that the model was not trained on"),
    flags.MODEL,
    out("DIR", "the folder for the calibrated copy of the model"),
    on_or_off(
        "--cautious",
        "allow for other fingers of the same person, and extrapolate to a FAR of 0.000001 "
        "(default: on)",
        default=True,
    ),
    flags.LISTING,
)
def calibrate(**given: Any) -> None:
    """Set a model's thresholds on labelled prints."""
    print(flags.model_summary(fpvit.calibrate(**flags.with_listing(given))))


@command(
    repeatable("--model M", f"a model to join: {flags.ANY_MODEL}; give two or more", required=True),
    repeatable(
        "--weight W",
        "a model's weight in the score; give one for each --model (default: equal)",
        type=float,
    ),
    flag(
        "--fit DATA",
        "fit the weights on these labelled prints, which the models were not trained on",
    ),
    out("DIR", "the folder for the new model"),
    flags.LISTING,
)
def fuse(model: list[str], weight: list[float], **given: Any) -> None:
    """Join several models into one, which gives a single embedding for each print."""
    print(
        flags.model_summary(fpvit.fuse(model, weights=weight or None, **flags.with_listing(given)))
    )
