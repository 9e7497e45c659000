"""Files on the Hugging Face hub, addressed as `hf://owner/repo[@revision]/path`."""

import posixpath
from pathlib import Path

from dinfer.errors import NotFoundError, UnavailableError, UsageError, brief

SCHEME = "hf://"


def download(address: str) -> Path:
    """The file's place in the hub's own cache. The hub's client shows the progress of a download."""
    from huggingface_hub import errors, hf_hub_download

    parts = address.removeprefix(SCHEME).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise UsageError(f"{address} is not a hub address; expected hf://OWNER/REPO/FILE.")
    owner, repository, file = parts
    repository, _, revision = repository.partition("@")
    try:
        return Path(hf_hub_download(f"{owner}/{repository}", file, revision=revision or None))
    except errors.LocalEntryNotFoundError as error:
        raise UnavailableError(f"Cannot reach the hub for {address}, and it is not in the cache.") from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.EntryNotFoundError) as error:
        raise NotFoundError(
            f"{address} is not on the hub; check the address, or set HF_TOKEN if it is private."
        ) from error
    except Exception as error:
        raise UnavailableError(f"Cannot download {address}: {brief(error, 300)}") from error


def sibling(address: str, relative: str) -> str:
    return f"{posixpath.dirname(address)}/{posixpath.normpath(relative)}"
