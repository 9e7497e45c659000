"""Finds a language model's files, as its exporter has laid them out: on disk or on the hub."""

import json
import os
from pathlib import Path
from typing import Any

from dinfer.errors import ModelError, brief, listing
from dinfer.ir.dialects import hub
from dinfer.text import decode_text

TOKENIZER, TOKENIZER_CONFIG, TOKEN_NAMES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
)
CONFIG, GENAI_CONFIG, GENERATION_CONFIG = "config.json", "genai_config.json", "generation_config.json"
CHAT_TEMPLATE = "chat_template.jinja"

_NAMES = TOKENIZER, TOKENIZER_CONFIG, TOKEN_NAMES, CONFIG, GENAI_CONFIG, GENERATION_CONFIG, CHAT_TEMPLATE
_MODEL_NAMES = "model.onnx", "decoder_model_merged.onnx"
_SUBFOLDER = "onnx"
_MAX_BYTES = 256 << 20


class Export:
    """The files beside a model. If its tokenizer is one folder up, the others may be there too."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self._model = os.fspath(model)
        self._downloaded = hub.download(self._model) if self._model.startswith(hub.SCHEME) else None
        self._folders = ["."] if self._find_at(TOKENIZER) else [".", ".."]

    def text(self, name: str) -> str:
        """Empty if there is no such file."""
        if (path := self._find(name)) is None:
            return ""
        try:
            if path.stat().st_size > _MAX_BYTES:
                raise ModelError(f"{path} has over {_MAX_BYTES} bytes.")
            return decode_text(path.read_bytes(), path, ModelError)
        except OSError as error:
            raise ModelError(f"Cannot read {path}: {error.strerror}.") from None

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        if (path := self._find(name)) is None:
            return {}
        try:
            content = json.loads(self.text(name))
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{path} is not valid JSON: {brief(error, 200)}.") from None
        if not isinstance(content, dict):
            raise ModelError(f"{path} must hold a JSON object.")
        return content

    def _find(self, name: str) -> Path | None:
        return next(filter(None, (self._find_at(f"{folder}/{name}") for folder in self._folders)), None)

    def _find_at(self, relative: str) -> Path | None:
        if self._downloaded:
            return hub.download_if_present(hub.sibling(self._model, self._downloaded, relative))
        path = Path(os.path.abspath(Path(self._model).parent / relative))
        return path if os.path.isfile(path) else None


def files_beside(model: Path) -> list[Path]:
    """Those that an Export would read, present or not. A model with no tokenizer has none."""
    near = Path(os.path.abspath(model)).parents[:2]
    for count, folder in enumerate(near, 1):
        if os.path.isfile(folder / TOKENIZER):
            return [each / name for each in near[:count] for name in _NAMES]
    return []


def is_export(source: str | os.PathLike[str]) -> bool:
    """Whether it is the folder or the hub repository of one language model, and not the model's file."""
    if os.fspath(source).startswith(hub.SCHEME):
        return not os.fspath(source).lower().endswith((".onnx", ".tflite"))
    return any(os.path.isfile(Path(source, name)) for name in (TOKENIZER, CONFIG, GENAI_CONFIG))


def model_in(source: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """The model's file, for a source that may be its export as a whole."""
    if not is_export(source):
        return source
    root = os.fspath(source).rstrip("/")
    usual = [f"{root}/{folder}{name}" for name in _MODEL_NAMES for folder in ("", f"{_SUBFOLDER}/")]
    if root.startswith(hub.SCHEME):
        if found := next(filter(hub.download_if_present, usual), None):
            return found
        raise ModelError(f"No model.onnx or {_SUBFOLDER}/model.onnx is found at {root}; name the file.")
    present = [str(path) for each in (".", _SUBFOLDER) for path in sorted(Path(root, each).glob("*.onnx"))]
    if chosen := next(filter(os.path.isfile, usual), present[0] if len(present) == 1 else None):
        return chosen
    if present:
        raise ModelError(f"{root} has {listing(Path(each).name for each in present)}; name one of them.")
    raise ModelError(f"{root} has no .onnx file; export the model to ONNX first.")


def name_of_export(source: str | os.PathLike[str]) -> str:
    """A name such as Qwen2.5-0.5B has no suffix to drop."""
    given = os.fspath(source)
    if given.startswith(hub.SCHEME):
        return given.removeprefix(hub.SCHEME).partition("/")[2].partition("/")[0].partition("@")[0]
    return Path(os.path.abspath(given)).name
