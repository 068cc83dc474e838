"""The exception that the core raises."""

import enum

from tremula import _core


class Code(enum.IntEnum):
    """The kinds of failure, as in the C API's `trm_code`."""

    INVALID = _core.TRM_INVALID
    UNSUPPORTED = _core.TRM_UNSUPPORTED
    SYSTEM = _core.TRM_SYSTEM
    OUT_OF_MEMORY = _core.TRM_OUT_OF_MEMORY
    ABORTED = _core.TRM_ABORTED
    FLOATING_POINT = _core.TRM_FLOATING_POINT
    CANCELLED = _core.TRM_CANCELLED
    INTERNAL = _core.TRM_INTERNAL


class Error(Exception):
    """A failure in the core. Each front end raises it again as its own exception class."""

    def __init__(self, message: str, code: int = Code.INVALID) -> None:
        super().__init__(message)
        self.code = Code(code)


_core.set_error_class(Error)
