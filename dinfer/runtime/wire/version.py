"""The version of the protocol between coordinators, gateways and workers. Peers must have the same."""

from dinfer.errors import IncompatibleError

# It rises with each release that changes what they say to each other.
PROTOCOL_VERSION = 2


def check_versions(worker: str, worker_version: int, coordinator_version: int) -> None:
    if worker_version != coordinator_version:
        older = "the worker" if worker_version < coordinator_version else "the coordinator"
        raise IncompatibleError(
            f"{worker} speaks protocol version {worker_version}, and the coordinator version "
            f"{coordinator_version}; upgrade dinfer on {older}."
        )
