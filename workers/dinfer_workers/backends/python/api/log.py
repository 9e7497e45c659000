"""A model's log. It goes to its worker's stderr, which Ray passes on to the server."""

import logging
import sys
from enum import IntEnum

from dinfer.formatting import printable

logger = logging.getLogger("dinfer.model")


class _Text(logging.Formatter):
    """A message may quote a client, who must not be able to forge a line or drive a terminal."""

    def __init__(self, model: str) -> None:
        super().__init__()
        self._model = model

    def format(self, record: logging.LogRecord) -> str:
        text = f"{record.levelname.lower()} {self._model}: {super().format(record)}"
        return "\n  ".join(map(printable, text.splitlines()))


def start(model: str) -> None:
    """It stays apart from the root logger, which is the model's to set up."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Text(model))
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


class Logger:
    class LogLevel(IntEnum):
        VERBOSE = logging.DEBUG
        INFO = logging.INFO
        WARNING = logging.WARNING
        ERROR = logging.ERROR

    VERBOSE, INFO, WARNING, ERROR = LogLevel

    @staticmethod
    def log(message: str, level: int = logging.INFO) -> None:
        logger.log(level, "%s", message)

    @staticmethod
    def log_verbose(message: str) -> None:
        logger.debug("%s", message)

    @staticmethod
    def log_info(message: str) -> None:
        logger.info("%s", message)

    @staticmethod
    def log_warn(message: str) -> None:
        logger.warning("%s", message)

    @staticmethod
    def log_error(message: str) -> None:
        logger.error("%s", message)
