"""PopTorch's exception classes, under the module name by which programs know them."""


class Error(Exception):
    """Anything that goes wrong in tracing, compiling or running a model."""

    type = "poptorch_error"
    location = ""

    @property
    def message(self) -> str:
        return str(self)


def isCompilingWithDispatcher() -> bool:
    """Whether a model is being traced."""
    from poptorch._capture import active  # That package imports this module.

    return active() is not None


class RecoverableError(Error):
    """A hardware fault that a reset would mend. Programs may catch it; it is never raised."""

    recovery_action = ""


class UnrecoverableError(Error):
    """A lasting hardware fault. Programs may catch it; it is never raised."""
