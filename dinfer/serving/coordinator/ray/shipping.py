"""Brings this very dinfer, and the libraries that it needs, to a node that lacks them."""

import hashlib
import io
import zipfile
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from typing import Any

from packaging.requirements import Requirement

from dinfer.serving.coordinator.ray import actors, portable

RuntimeEnv = Mapping[str, Any]

INSTALL_SECONDS = 600

own_digest = cache(portable.source_digest)


def distributions() -> list[str]:
    """Those to ask a node about."""
    return sorted({"dinfer", *(Requirement(line).name for line in metadata.requires("dinfer") or ())})


def environments_for(
    digest: str, versions: Mapping[str, str], extra: str, inherited: RuntimeEnv
) -> list[RuntimeEnv]:
    """For a node with this inventory under `inherited`, in the order to try them.

    Without a package index, the code alone may still do for the backends whose libraries the node has.
    """
    modules = inherited.get("py_modules", [])
    if digest == own_digest() and "dinfer" in versions and _package_uri() not in modules:
        return [{}]
    code = {"py_modules": list(dict.fromkeys([_package_uri(), *modules]))}
    if packages := _lacking(versions, extra):
        pip = {"packages": [*inherited.get("pip", {}).get("packages", ()), *packages], "pip_check": False}
        return [{**code, "pip": pip, "config": {"setup_timeout_seconds": INSTALL_SECONDS}}, code]
    return [code]


def for_an_attempt(environment: RuntimeEnv, attempt: str) -> RuntimeEnv:
    """Ray repeats an environment's failure for 10 minutes, so each has its own. What pip installs stays."""
    if "pip" not in environment:
        return environment
    return {**environment, "env_vars": {"DINFER_ATTEMPT": attempt}}


def upload(environment: RuntimeEnv) -> None:
    """Before each use, since Ray forgets a package that no job or detached actor has."""
    from ray._private.runtime_env import packaging

    if not environment:
        return
    uri = _package_uri()
    with actors.through_head():
        packaging.pin_runtime_env_uri(uri, expiration_s=2 * INSTALL_SECONDS)
        if not packaging.package_exists(uri):
            packaging.upload_package_to_gcs(uri, _package())


def _lacking(versions: Mapping[str, str], extra: str) -> list[str]:
    """In the versions that this process has."""
    lacking = []
    for needed in map(Requirement, metadata.requires("dinfer") or ()):
        applies = needed.marker is None or needed.marker.evaluate({"extra": extra})
        suits = needed.name in versions and needed.specifier.contains(versions[needed.name], True)
        if applies and not suits and (own := next(iter(metadata.distributions(name=needed.name)), None)):
            lacking.append(f"{needed.name}=={own.version}")
    return lacking


@cache
def _package_uri() -> str:
    """Coordinators with the same sources may have different builds of the core."""
    build = hashlib.sha256(dict(portable.source_files())[portable.CORE].read_bytes()).hexdigest()[:8]
    return f"gcs://_ray_pkg_dinfer_{own_digest()}{build}.zip"


@cache
def _package() -> bytes:
    """With the compiled core, and the metadata, which holds the backends' entry points."""
    own, content = metadata.distribution("dinfer"), io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, path in portable.source_files():
            archive.writestr(name, path.read_bytes())
        for name in ("METADATA", "entry_points.txt"):
            archive.writestr(f"dinfer-{own.version}.dist-info/{name}", own.read_text(name) or "")
    return content.getvalue()
