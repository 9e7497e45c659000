"""System shared memory that clients on this machine register, to pass tensors through."""

import contextlib
import io
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dinfer.errors import Error, ForbiddenError, InputError, LimitError, NotFoundError
from dinfer.gateway.parameters import Parameters, whole_number
from dinfer.wire.generated.inference_pb2 import SystemSharedMemoryStatusResponse

Status = SystemSharedMemoryStatusResponse.RegionStatus

REGION = "shared_memory_region"
MAX_REGIONS = 512  # each holds a file open

_FOLDER = Path("/dev/shm")  # where shm_open looks


@dataclass(frozen=True)
class Window:
    """A tensor's place in a region. It is copied, since a mapping crashes if its client shrinks it."""

    region: str
    file: io.FileIO
    offset: int
    size: int

    def read(self) -> bytes:
        with self._whole():
            return os.pread(self.file.fileno(), self.size, self.offset)

    def write(self, name: str, data: memoryview) -> None:
        if len(data) > self.size:
            raise InputError(
                f"The output {name!r} takes {len(data)} bytes, but its shared memory has {self.size}."
            )
        with self._whole():
            if os.pwrite(self.file.fileno(), data, self.offset) < len(data):
                raise LimitError("The shared memory of this machine is full.")

    @contextlib.contextmanager
    def _whole(self) -> Iterator[None]:
        if os.fstat(self.file.fileno()).st_size < self.offset + self.size:
            raise InputError(f"The shared memory of the region {self.region!r} has shrunk.")
        try:
            yield
        except OSError as error:
            raise Error(f"Cannot use the region {self.region!r}: {error.strerror}.") from None


class _Memory(io.FileIO):
    """It closes when its region is gone and its last request has ended."""

    def __del__(self) -> None:
        self.close()


class Regions:
    def __init__(self, allowed: bool) -> None:
        self.allowed = allowed
        self._regions: dict[str, tuple[Status, io.FileIO]] = {}

    def register(self, region: Status) -> None:
        self._check_allowed()
        name, key = region.name, region.key
        if not name or len(name) > 256 or name in self._regions:
            raise InputError(f"A region needs a short name that no other has, not {name[:256]!r}.")
        if len(self._regions) >= MAX_REGIONS:
            raise LimitError(f"This server has its limit of {MAX_REGIONS} regions; unregister some.")
        if "/" in key.lstrip("/") or "\0" in key:
            raise InputError(f"A key is a name such as /inputs, with no further slash; got {key[:256]!r}.")
        try:
            file = _Memory(
                os.open(_FOLDER / key.lstrip("/"), os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK), "r+"
            )
        except OSError as error:
            raise InputError(f"Cannot open the shared memory {key[:256]!r}: {error.strerror}.") from None
        found = os.fstat(file.fileno())
        if not stat.S_ISREG(found.st_mode) or region.offset + region.byte_size > found.st_size:
            raise InputError(
                f"The region needs {region.offset + region.byte_size} bytes of {key!r}, "
                f"which has {found.st_size}."
            )
        self._regions[name] = region, file

    def unregister(self, name: str) -> None:
        """With no name, all. Load tools do that at their start, whether they use any or not."""
        if name:
            self._regions.pop(name, None)
        else:
            self._regions.clear()

    def status(self, name: str) -> list[Status]:
        self._check_allowed()
        return [self._find(name)[0]] if name else [region for region, _ in self._regions.values()]

    def window(self, tensor: str, parameters: Parameters) -> Window:
        self._check_allowed()
        region, file = self._find(parameters[REGION].string_param)
        offset, size = (whole_number(parameters, f"shared_memory_{key}") for key in ("offset", "byte_size"))
        if offset + size > region.byte_size:
            raise InputError(
                f"{tensor!r} needs {offset + size} bytes of the region {region.name!r}, "
                f"which has {region.byte_size}."
            )
        return Window(region.name, file, region.offset + offset, size)

    def _find(self, name: str) -> tuple[Status, io.FileIO]:
        if name not in self._regions:
            raise NotFoundError(f"No shared memory region is registered as {name[:256]!r}.")
        return self._regions[name]

    def _check_allowed(self) -> None:
        if not self.allowed:
            raise ForbiddenError("Clients' shared memory is off; start the server with --allow-client-shm.")
