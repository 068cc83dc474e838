"""PopTorch's exception classes, under the module name by which programs know them."""

from tremula.torch.errors import Error as Error
from tremula.torch.tracer import active


def isCompilingWithDispatcher() -> bool:
    """Whether a model is being traced."""
    return active() is not None


class RecoverableError(Error):
    """A hardware fault that a reset would mend. Programs may catch it; it is never raised."""

    recovery_action = ""


class UnrecoverableError(Error):
    """A lasting hardware fault. Programs may catch it; it is never raised."""
