"""Files on the Hugging Face hub, addressed as `hf://owner/repo[@revision]/path`."""

import os
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from dinfer.errors import NotFoundError, UnavailableError, UsageError, brief

SCHEME = "hf://"

# As in the hub's own addresses, a slash in a revision is written %2F, except in one such as refs/pr/1.
_ADDRESS = re.compile(r"hf://([^/@]+/[^/@]+)(?:@(refs/[^/]+/[^/]+|[^/]*))?/(.+)")
_BLOB_STORE_MARKER = ".huggingface-shared-blobs"


def download(address: str) -> Path:
    """The file's place in the hub's own cache. The hub's client shows the progress of a download."""
    from huggingface_hub import errors, hf_hub_download

    repository, revision, file = _parse(address)
    try:
        return Path(hf_hub_download(repository, file, revision=revision or None))
    except errors.LocalEntryNotFoundError as error:
        raise UnavailableError(f"Cannot reach the hub for {address}, and it is not in the cache.") from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.EntryNotFoundError) as error:
        raise NotFoundError(
            f"{address} is not on the hub; check the address, or set HF_TOKEN if it is private."
        ) from error
    except Exception as error:
        raise UnavailableError(f"Cannot download {address}: {brief(error, 300)}") from error


def download_if_present(address: str) -> Path | None:
    """With HF_HUB_OFFLINE, the cache is taken to have all that there is."""
    from huggingface_hub import constants, try_to_load_from_cache

    repository, revision, file = _parse(address)
    if file.startswith("../"):
        return None
    try:
        return download(address)
    except NotFoundError:
        return None
    except UnavailableError:
        # The cache also remembers the files that a commit lacks.
        if constants.HF_HUB_OFFLINE or try_to_load_from_cache(repository, file, revision=revision or None):
            return None
        raise


def sibling(address: str, downloaded: Path, relative: str) -> str:
    """The address of a file near this one, in the same commit though the branch may have moved on."""
    repository, _, file = _parse(address)
    commit = downloaded.parents[len(Path(file).parts) - 1].name
    return f"{SCHEME}{repository}@{commit}/{posixpath.normpath(Path(file).parent / relative)}"


def blob_stores(folders: Iterable[Path]) -> set[Path]:
    """A cache keeps the large files of all its repositories in one store, and links to them."""
    stores = {above / "blobs" for folder in folders for above in folder.parents}
    return {store for store in stores if os.path.isfile(store / _BLOB_STORE_MARKER)}


def _parse(address: str) -> tuple[str, str, str]:
    if not (found := _ADDRESS.fullmatch(address)):
        raise UsageError(f"{address} is not a hub address; expected hf://OWNER/REPO/FILE.")
    return found[1], unquote(found[2] or ""), found[3]
