"""PopART's and Poplar's exception classes, and which of them a failure in the core becomes."""

import contextlib
from collections.abc import Iterator

from popart._enums import RecoveryAction
from tremula import Code, Error


class popart_exception(Exception): ...


class popart_internal_exception(popart_exception): ...


class popart_runtime_error(popart_exception): ...


class OutOfMemoryException(popart_exception):
    def getSummaryReport(self) -> str:
        return str(self)

    def getProfilePath(self) -> str:
        return ""


class poplibs_exception(Exception): ...


class poplar_exception(Exception): ...


class poplar_runtime_error(poplar_exception): ...


class poplar_application_runtime_error(poplar_runtime_error): ...


class poplar_system_runtime_error(poplar_runtime_error): ...


class poplar_recoverable_runtime_error(poplar_system_runtime_error):
    recoveryAction = RecoveryAction.IPU_RESET


class poplar_unrecoverable_runtime_error(poplar_system_runtime_error): ...


class poplar_unknown_runtime_error(poplar_system_runtime_error): ...


_CLASSES: dict[Code, type[Exception]] = {
    Code.OUT_OF_MEMORY: OutOfMemoryException,
    Code.ABORTED: poplar_application_runtime_error,
    Code.FLOATING_POINT: poplar_application_runtime_error,
    Code.INTERNAL: popart_internal_exception,
}


def translate(error: Error) -> Exception:
    return _CLASSES.get(error.code, popart_exception)(str(error))


@contextlib.contextmanager
def translated() -> Iterator[None]:
    """Raises the core's failures as the classes that PopART programs catch."""
    try:
        yield
    except Error as error:
        raise translate(error) from None
