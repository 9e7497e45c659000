import asyncio
import socket

import pytest

from dinfer.errors import UnavailableError
from dinfer.runtime.mesh import Mesh
from dinfer.wire.loop import run_on_loop


async def interrupted_call(interrupt):
    """To a port that accepts, and never answers."""
    mesh = Mesh("token")
    mesh.start(None)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.setblocking(False)
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        call = asyncio.create_task(mesh.call(address, "Describe"))
        with (await asyncio.get_running_loop().sock_accept(silent))[0]:
            await interrupt(mesh, address, call)
            await asyncio.wait([call])
    await mesh.close()
    return call


def test_a_call_to_a_worker_that_is_removed_fails_and_does_not_cancel_its_caller():
    call = run_on_loop(interrupted_call(lambda mesh, address, _call: mesh.forget(address)))
    with pytest.raises(UnavailableError):
        call.result()


def test_a_call_can_be_cancelled():
    async def cancel(_mesh, _address, call):
        call.cancel()

    assert run_on_loop(interrupted_call(cancel)).cancelled()
