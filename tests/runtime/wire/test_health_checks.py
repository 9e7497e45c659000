"""Health checks need no token, so they must cost other calls nothing."""

from dinfer import _core
from dinfer.runtime.wire.address import listen
from tests.support.frames import STREAMS, RawClient, call, opening
from tests.support.processes import wait_until

PLACES = 4096


def test_health_checks_take_no_places_from_other_calls():
    watches = []

    def on_call(taken):
        if taken.method.endswith("Watch"):
            watches.append(taken)
        else:
            taken.finish(None)

    server = _core.Server("secret", None, 1 << 20, 60)
    address = listen("127.0.0.1", 0, lambda at: server.serve_clients(at, None, on_call, None))
    try:
        with RawClient(address) as client:
            watch = {":path": "/grpc.health.v1.Health/Watch"}
            client.send(*(opening(stream, "", watch) for stream in STREAMS[:PLACES]))
            wait_until(lambda: len(watches) == PLACES)
            one_more, other = STREAMS[PLACES : PLACES + 2]
            client.send(
                opening(one_more, "", watch), call(other, "any", headers={"authorization": "Bearer secret"})
            )
            assert (client.answer(one_more).status, client.answer(other).status) == (
                "RESOURCE_EXHAUSTED",
                "OK",
            )
    finally:
        server.stop(0).result()
