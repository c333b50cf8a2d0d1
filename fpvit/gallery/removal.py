"""Erases ids from a gallery. It needs no model, so it works whatever state that is in."""

from collections.abc import Iterable

from fpvit.errors import InputError
from fpvit.files.storage import StrPath, local_path
from fpvit.gallery.store import sweep, transaction
from fpvit.scans.image_files import as_text


def remove(gallery: StrPath, ids: str | Iterable[str]) -> int:
    """Erases either all of the ids or none, and returns the number of prints that they had."""
    many = isinstance(ids, Iterable) and not isinstance(ids, str)
    wanted = dict.fromkeys(as_text(str(id)) for id in (ids if many else [ids]))
    path = local_path(gallery)
    with transaction(path, write=True) as store:
        store.state()
        absent = [id for id in wanted if not store.digests(id)]
        count = 0 if absent else sum(map(store.remove, wanted))
    sweep(path)  # This also finishes an earlier removal that was killed before it got here.
    if absent:
        raise InputError(
            f"{gallery} has no id {', '.join(map(repr, absent[:10]))}, so nothing was removed. "
            "'fpvit info --ids' lists its ids."
        )
    return count
