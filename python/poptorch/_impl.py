"""Private names that libraries built on PopTorch import from here."""

from poptorch._wrapping import isWrapped, rewrapModelIfNecessary, unwrapModelIfNecessary
from poptorch.poptorch_core import Error
from tremula.torch.tracer import active

__all__ = [
    "createPoptorchError",
    "isDispatchTracing",
    "isRunningOnIpu",
    "isWrapped",
    "rewrapModelIfNecessary",
    "unwrapModelIfNecessary",
]


def isRunningOnIpu() -> bool:
    """True inside a model while it is traced, and false when PyTorch itself runs it."""
    return active() is not None


isDispatchTracing = isRunningOnIpu


def createPoptorchError(msg: str) -> Error:
    return Error(msg)
