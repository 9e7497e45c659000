"""The version of the protocol between coordinators, gateways and workers."""

from dinfer.errors import IncompatibleError

# It rises only when an older peer would misunderstand. A new call that can be done without does not count.
PROTOCOL_VERSION = 1
OLDEST_PROTOCOL_VERSION = 1


def agree_on_version(address: str, oldest: int, newest: int) -> int:
    """The newest version that both this process and the worker speak."""
    if newest < OLDEST_PROTOCOL_VERSION or oldest > PROTOCOL_VERSION:
        older = "the worker" if newest < OLDEST_PROTOCOL_VERSION else "this machine"
        raise IncompatibleError(
            f"The worker at {address} speaks protocol versions {oldest} to {newest}, but this dinfer speaks "
            f"{OLDEST_PROTOCOL_VERSION} to {PROTOCOL_VERSION}; upgrade dinfer on {older}."
        )
    return min(newest, PROTOCOL_VERSION)
