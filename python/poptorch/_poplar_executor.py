"""Private names that libraries import from here.

PopTorch Geometric executes this module a second time, so it must define nothing.
"""

from poptorch._executor import PoplarExecutor
from poptorch._tracing import (
    _OverwriteContextManager,
    registerPostCompileHook,
    registerPreCompileHook,
)

__all__ = [
    "PoplarExecutor",
    "_OverwriteContextManager",
    "registerPostCompileHook",
    "registerPreCompileHook",
]
