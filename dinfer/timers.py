"""The waits that tests shorten, with their `shorten` fixture. They are not options."""

import os
from typing import NamedTuple


class Timer(NamedTuple):
    name: str
    usual: float

    @property
    def variable(self) -> str:
        """Unlike a patched constant, it reaches the processes that a test starts."""
        return f"DINFER_TEST_{self.name}_SECONDS"

    @property
    def seconds(self) -> float:
        return float(os.environ.get(self.variable, self.usual))


RENEWAL = Timer("RENEWAL", 30.0)
"""How often a worker is told which of its plans are still in use."""
WATCH = Timer("WATCH", 1.0)
"""How often a repository is scanned."""
HOLES_SETTLE = Timer("HOLES_SETTLE", 60.0)
"""After this long unchanged, a file with holes is taken for a finished sparse file."""
COPY_PAUSE = Timer("COPY_PAUSE", 5.0)
"""How long a first read waits for the rest, if only some of a model's files have just been written."""
TRIAL = Timer("TRIAL", 300.0)
"""How long one replica of a new version may take over one check, or one entry of its warm-up."""
SCRIPT_TRIAL = Timer("SCRIPT_TRIAL", 60.0)
"""How long one instance of a new Python model may take over all of the made-up inputs."""
SERVING_SCRIPT = Timer("SERVING_SCRIPT", 10.0)
"""How much longer than that took the serving version is waited for. If it has hung, its clients wait too."""
GATEWAY_PROBE = Timer("GATEWAY_PROBE", 6.0)
"""A gateway that has missed a poll is replaced if it is then silent for this long."""
NO_GATEWAY = Timer("NO_GATEWAY", 60.0)
"""How long a server that has no name may be without a gateway."""
NEW_NODE = Timer("NEW_NODE", 600.0)
"""For an autoscaler to start a machine, and for that to fetch its image."""
NODE_REFUSAL = Timer("NODE_REFUSAL", 60.0)
"""Until a node that could not run a backend is tried again. A try may run pip, which fails at length."""
UNREADY = Timer("UNREADY", 5.0)
"""How long a gateway that is to stop serves on as not ready, for balancers to notice."""
HANDOVER = Timer("HANDOVER", 60.0)
"""How long a worker that is to stop waits for a successor, unless its node's drain has a deadline."""
CONNECTION_AGE = Timer("CONNECTION_AGE", 300.0)
"""After about this long a client is asked to connect again."""
FAILING = Timer("FAILING", 60.0)
"""A model is judged by its requests of this long. The core keeps no more than the usual."""
REMOVED = Timer("REMOVED", 900.0)
"""How long the counts of a version that is no longer served are shown."""
NO_COORDINATOR = Timer("NO_COORDINATOR", 15.0)
"""A gateway that has not been polled for this long says that its coordinator is away."""
