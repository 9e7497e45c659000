"""OpenAI's routes, for the models that generate text."""

import time
from collections.abc import Iterator
from typing import Any

from dinfer.errors import NotFoundError
from dinfer.serving.gateway.http import Request, Response, Route, json_response
from dinfer.serving.gateway.models import Models


def openai_routes(models: Models) -> Iterator[Route]:
    started = int(time.time())

    def described(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started, "owned_by": "dinfer"}

    def names() -> list[str]:
        """Of each name, the newest version answers."""
        newest = {served.wiring.name: served for served in reversed(list(models))}
        return sorted(name for name, served in newest.items() if served.offer.policy.generates)

    async def list_models(_http: Request) -> Response:
        return json_response({"object": "list", "data": list(map(described, names()))})

    async def get_model(http: Request) -> Response:
        if http.name not in names():
            raise NotFoundError(f"No model that generates text is named {http.name[:200]!r}.")
        return json_response(described(http.name))

    yield Route("POST", "/v1/chat/completions", "ChatCompletion", None)
    yield Route("POST", "/v1/completions", "Completion", None)
    yield Route("GET", "/v1/models", "ModelMetadata", list_models)
    yield Route("GET", "/v1/models/{name}", "ModelMetadata", get_model)
