"""`dinfer.serve`. It imports nothing slow, so that an embedded Ray can start while the rest is imported."""

from typing import TYPE_CHECKING

from dinfer.options.functions import with_keywords
from dinfer.options.server import ServeOptions
from dinfer.serving.coordinator.ray.session import starting_early

if TYPE_CHECKING:
    from dinfer.compiler.network import ModelSource
    from dinfer.serving.coordinator.server import Server


@with_keywords(ServeOptions)
def serve(model: "ModelSource", options: ServeOptions) -> "Server":
    """Serves a model, or a folder of them, from Ray workers. It returns once they are ready.

    A model's own files override the arguments. `Server.address` tells which port it got.
    """
    with starting_early(options.ray):
        from dinfer.serving.arguments import settings_of
        from dinfer.serving.coordinator.server import start_server

        return start_server(model, settings_of(options))
