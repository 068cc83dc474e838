"""PopTorch's exception classes, under the module name by which programs know them."""


class Error(Exception):
    """Anything that goes wrong in tracing, compiling or running a model."""

    type = "poptorch_error"
    location = ""

    @property
    def message(self) -> str:
        return str(self)


class RecoverableError(Error):
    """A hardware fault that a reset would mend. Programs may catch it; it is never raised."""

    recovery_action = ""


class UnrecoverableError(Error):
    """A lasting hardware fault. Programs may catch it; it is never raised."""
