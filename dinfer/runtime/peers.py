"""Calls to workers over a mesh's own connections."""

import asyncio
from typing import Any

from google.protobuf import message_factory

from dinfer import _core
from dinfer.runtime.wire.pool import POOL
from dinfer.runtime.wire.rpc import WORKLOAD_SERVICE, serialize

_SECONDS = 10.0


async def ask(
    mesh: _core.Mesh, address: str, method: str, request: Any = None, seconds: float = _SECONDS
) -> Any:
    data = await asyncio.wrap_future(mesh.call(address, method, serialize(request), seconds))
    reply = POOL.FindServiceByName(WORKLOAD_SERVICE).methods_by_name[method].output_type
    return message_factory.GetMessageClass(reply).FromString(data)
