"""Says in words what a gallery holds."""

import itertools
from pathlib import Path

from fpvit.gallery.store import transaction
from fpvit.models.bundle import Model, model_from_files
from fpvit.models.describe_model import describe_model
from fpvit.terminal import aligned, printable


def model_in(gallery: Path) -> Model:
    """Loads the model that is stored in a gallery."""
    with transaction(gallery) as store:
        files = store.model_files()
    return model_from_files(files, gallery)


def describe_gallery(path: Path) -> str:
    """Describes a gallery's prints, ids and model, for `fpvit info`."""
    with transaction(path) as store:
        size, ids = store.state().size, store.ids()
        first = [printable(id) for id, _ in itertools.islice(ids, 3)]
        count = len(first) + sum(1 for _ in ids)
    examples = f", such as {', '.join(first)}" * bool(first)
    facts = [("gallery", f"{size:,} print(s)"), ("ids", f"{count:,}{examples}")]
    return f"{aligned(facts)}\n{describe_model(model_in(path))}"


def list_ids(path: Path) -> list[str]:
    """Returns a gallery's ids, made safe to print on a terminal."""
    with transaction(path) as store:
        store.state()
        return [printable(id) for id, _ in store.ids()]
