"""PopART's loggers, on top of the standard library's logger "popart"."""

import logging
import os
import sys

from popart._errors import popart_exception

_LEVELS = {"TRACE": 5, "DEBUG": 10, "INFO": 20, "WARN": 30, "ERR": 40, "CRITICAL": 50, "OFF": 60}
log = logging.getLogger("popart")


class Logger:
    def __init__(self, name: str = "all") -> None:
        self._logger = own = log if name in ("all", "popart") else log.getChild(name)
        self.debug, self.info, self.warn = own.debug, own.info, own.warning
        self.error, self.critical = own.error, own.critical

    def setLevel(self, level: str) -> None:
        number = _LEVELS.get({"ERROR": "ERR", "WARNING": "WARN"}.get(level, level))
        if number is None:
            raise popart_exception(f"{level!r} is not a log level; use one of {', '.join(_LEVELS)}")
        self._logger.setLevel(number)
        if not log.hasHandlers():
            place = os.environ.get("POPART_LOG_DEST") or "stderr"
            handler: logging.Handler = (
                logging.StreamHandler(getattr(sys, place))
                if place in ("stdout", "stderr")
                else logging.FileHandler(place)
            )
            handler.setFormatter(logging.Formatter("%(name)s %(levelname)s: %(message)s"))
            log.addHandler(handler)


def getLogger(name: str = "all") -> Logger:
    return Logger(name)


if os.environ.get("POPART_LOG_LEVEL") in _LEVELS:
    getLogger().setLevel(os.environ["POPART_LOG_LEVEL"])


def initializePoplarDebugInfo(filename: str, format: str = "json") -> None:
    """No file is written: it is for PopVision. Tremula's own profile names source lines."""


def closePoplarDebugInfo() -> None:
    """Likewise."""
