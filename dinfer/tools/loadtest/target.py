"""The server under test."""

from dataclasses import dataclass, field
from typing import Any

import grpc

from dinfer.client import Client
from dinfer.errors import DeadlineError, UnavailableError
from dinfer.runtime.wire import rpc
from dinfer.runtime.wire.address import is_loopback, split_address
from dinfer.runtime.wire.tls import Tls, channel_credentials

_BALANCING = {
    "grpc.lb_policy_name": "round_robin",  # the default would use only the first of a name's addresses
    "grpc.dns_min_time_between_resolutions_ms": 1000,  # so that a pod's replacement is soon found
}


@dataclass(frozen=True)
class Target:
    url: str
    token: str | None = field(default=None, repr=False)
    tls: Tls | None = None

    def metadata(self, model: str, version: str, seconds: float) -> dict[str, Any]:
        with Client(self.url, token=self.token or "", tls=self.tls or False) as client:
            try:
                return client.metadata(model, version=version or None, timeout=seconds)
            except DeadlineError:
                raise self.silence(seconds) from None

    def silence(self, seconds: float) -> UnavailableError:
        return UnavailableError(
            f"Cannot reach {self.url} (no answer in {seconds:g} s); is a gRPC server running there? "
            "--connect-timeout waits longer."
        )

    def open_channel(self) -> grpc.aio.Channel:
        """With a connection of its own to each address that the host's name has."""
        proxy = {"grpc.enable_http_proxy": int(not is_loopback(split_address(self.url)[0]))}
        options = list((dict(rpc.CLIENT_OPTIONS) | _BALANCING | proxy).items())
        if self.tls is None:
            return grpc.aio.insecure_channel(f"dns:///{self.url}", options)
        return grpc.aio.secure_channel(f"dns:///{self.url}", channel_credentials(self.tls), options)
