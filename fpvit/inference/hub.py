"""Fetches the files of a bundle from the Hugging Face hub, whose client keeps them in its cache."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from fpvit.base.errors import InputError

_NAME = re.compile(r"hf:(\w[-.\w]*/\w[-.\w]*)(?:@(\w[-\w]*(?:[./][-\w]+)*))?", re.ASCII)
_DOCUMENT = "model.json"


def fetch(name: str, file: str = _DOCUMENT, commit: str | None = None) -> Path:
    """Fetches one file of hf:OWNER/NAME[@REVISION], and returns its folder, named by its commit.

    Without a connection, the client gives the commit that it fetched last.
    """
    repository, revision = _parsed(name)
    with _asking_for(name):
        path = huggingface_hub.hf_hub_download(repository, file, revision=commit or revision)
    return Path(path).parent


def holds_bundle(name: object) -> bool:
    """Tells a bundle on the hub from the weights of another library, and from any local path."""
    with contextlib.suppress(InputError):
        return isinstance(name, str) and bool(fetch(name))
    return False


def repository_of(name: object) -> str | None:
    """Returns the OWNER/NAME of a name on the hub, and None for anything else."""
    found = _NAME.fullmatch(name) if isinstance(name, str) else None
    return found[1] if found else None


def mark_of_check(digest: str) -> Path:
    """Returns the file that exists once the downloaded bundle with this digest has been checked."""
    return huggingface_hub.cached_assets_path("fpvit", "checked") / digest


def require_public(name: str) -> None:
    """Refuses a model that a machine without the user's token or cache could not fetch."""
    repository, revision = _parsed(name)
    url = huggingface_hub.hf_hub_url(repository, _DOCUMENT, revision=revision)
    private = "The workers get no token, so copy a private model to a bucket with 'fpvit export'."
    with _asking_for(name, private):
        huggingface_hub.get_hf_file_metadata(url, token=False)


def _parsed(name: str) -> tuple[str, str | None]:
    if not (found := _NAME.fullmatch(name)):
        raise InputError(f"{name!r} must be hf:OWNER/NAME or hf:OWNER/NAME@REVISION.")
    return found[1], found[2]


@contextlib.contextmanager
def _asking_for(name: str, if_private: str = "For a private one, set HF_TOKEN.") -> Iterator[None]:
    """Turns a failed request into a message with its remedy."""
    try:
        yield
    except errors.RepositoryNotFoundError as error:
        raise InputError(f"The hub shows no model {name}. Check the name. {if_private}") from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{name} names no branch, tag or commit of that model.") from error
    except errors.LocalEntryNotFoundError as error:
        raise InputError(
            f"{name} is not in this machine's cache, and the hub is out of reach. Use it once with "
            "a connection and without HF_HUB_OFFLINE, or give the folder of a copy."
        ) from error
    except errors.EntryNotFoundError as error:
        raise InputError(
            f"{name} is no whole fpvit bundle, which has {_DOCUMENT} and its weights. Weights of "
            "timm or transformers are for 'fpvit train --init-from'."
        ) from error
    except Exception as error:  # The client's HTTP library, and so its errors, vary by version.
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise InputError(f"{name} cannot be fetched ({cause}).") from error
