"""Times the layers of one run."""

import contextlib
import logging
import time
from collections.abc import Mapping, MutableMapping
from typing import Any

from dinfer.backend import LayerTime, Workload
from dinfer.errors import brief
from dinfer.ir.graph import Array

logger = logging.getLogger(__name__)


class LayerTimer:
    """Has a workload time its layers. If it cannot, the run goes on: that is no reason to fall back."""

    def __init__(self) -> None:
        self.layers: list[LayerTime] = []
        self.start_ns = self.end_ns = time.monotonic_ns()
        """Of the run itself, without what the engine's profiler did before and after."""

    def run(
        self, workload: Workload, inputs: Mapping[str, Array], state: MutableMapping[str, Any] | None
    ) -> Mapping[str, Array]:
        self.layers.clear()
        with contextlib.ExitStack() as stack:
            try:
                workload = stack.enter_context(workload.timed(inputs, self.layers.append))
            except Exception as error:
                logger.warning("Layers cannot be timed: %s", brief(error))
            self.start_ns = time.monotonic_ns()
            try:
                outputs = workload.run(inputs, None, state)
            finally:
                self.end_ns = time.monotonic_ns()
            try:
                stack.close()
            except Exception as error:
                logger.warning("Layers cannot be timed: %s", brief(error))
        return outputs
