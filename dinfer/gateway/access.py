"""Which token each public call needs."""

from dataclasses import dataclass, field

from dinfer.errors import Error, ForbiddenError, TokenError
from dinfer.wire.tokens import carries

_HEALTH = frozenset({"ServerLive", "ServerReady", "ModelReady"})
_HEALTH_SERVICE = "/grpc.health.v1.Health/"
_CONTROL = frozenset({"RepositoryModelLoad", "RepositoryModelUnload", "Faults"})


@dataclass(frozen=True)
class Access:
    token: str | None = field(default=None, repr=False)
    control_token: str | None = field(default=None, repr=False)
    """It is good for every call. With none, `token` is."""

    def refusal(self, call: str, authorization: str) -> Error | None:
        """`call` is a gRPC method, with or without its service. A REST route is named after its twin."""
        name = call.rpartition("/")[2]
        if name in _HEALTH or call.startswith(_HEALTH_SERVICE):
            return None
        if self.control_token is not None and carries(authorization, self.control_token):
            return None
        if self.token is not None and not carries(authorization, self.token):
            return TokenError("The token is missing or wrong.")
        if self.control_token is not None and name in _CONTROL:
            return (ForbiddenError if self.token else TokenError)("This call needs the control token.")
        return None
