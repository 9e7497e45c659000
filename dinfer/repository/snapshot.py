"""Reads a model whose files may be overwritten while it is served."""

import errno
import os
from collections.abc import Mapping

from dinfer.dialects.files import read_signatures
from dinfer.errors import ModelError, UnavailableError
from dinfer.graph import Graph
from dinfer.network import read_graphs
from dinfer.repository.entries import Version, stamp_of

# Trying again may help, so the version is not given up until its files change.
_PASSING = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO, errno.ESTALE)


def read_snapshot(version: Version) -> Mapping[str, Graph]:
    """Its weights are needed again whenever a worker is replaced, so they are copied to private files."""
    if not isinstance(version.source, str | os.PathLike) or not os.path.isfile(version.source):
        return read_graphs(version.source)  # a network, a file of the hub, or an error
    try:
        graphs = read_signatures(version.source, private=True)
    except ModelError as error:
        cause: BaseException | None = error
        while isinstance(cause, ModelError):
            cause = cause.__cause__
        if isinstance(cause, OSError) and cause.errno in _PASSING:
            raise UnavailableError(
                f"Cannot make a temporary copy of {version.source}: {cause.strerror}."
            ) from None
        raise
    if stamp_of(file for file, *_ in version.stamp) != version.stamp:
        raise UnavailableError(f"{version.source} changed while it was read.")
    return graphs
