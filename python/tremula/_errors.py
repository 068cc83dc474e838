"""The exception that the core raises."""

import enum


class Code(enum.IntEnum):
    """The kinds of failure, as in the C API's `trm_code`."""

    INVALID = 1
    UNSUPPORTED = 2
    SYSTEM = 3
    OUT_OF_MEMORY = 4
    ABORTED = 5
    FLOATING_POINT = 6
    CANCELLED = 7
    INTERNAL = 8


class Error(Exception):
    """A failure in the core. Each front end raises it again as its own exception class."""

    def __init__(self, message: str, code: int = Code.INVALID) -> None:
        super().__init__(message)
        self.code = Code(code)
