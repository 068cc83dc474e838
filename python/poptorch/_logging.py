"""The package's logger, and PopTorch's names for its levels."""

import logging
import os

logger = logging.getLogger("poptorch::python")

_LEVELS: dict[str | int, int] = {
    **dict.fromkeys(["TRACE", "TRACE_ALL", "DEBUG", "DEBUG_IR", 0, 1], logging.DEBUG),
    **dict.fromkeys(["INFO", 2], logging.INFO),
    **dict.fromkeys(["WARN", 3], logging.WARNING),
    **dict.fromkeys(["ERR", 4], logging.ERROR),
    **dict.fromkeys(["OFF", 6], logging.CRITICAL + 1),
}


def _level(name: str | int) -> int:
    if name not in _LEVELS:
        raise ValueError(f"{name!r} is no log level: use TRACE, DEBUG, INFO, WARN, ERR or OFF")
    return _LEVELS[name]


def setLogLevel(level: str | int) -> None:
    """Chooses how much is logged: TRACE, DEBUG, INFO, WARN (the default), ERR or OFF."""
    logger.setLevel(_level(level))


def setPopartLogLevel(level: str) -> None:
    logging.getLogger("popart").setLevel(_level(level))


_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter("[poptorch] [%(levelname)s] %(message)s"))
logger.addHandler(_handler)
setLogLevel(os.environ.get("POPTORCH_LOG_LEVEL") or "WARN")
