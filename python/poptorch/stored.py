"""The names that saved executables have for PopTorch's classes and functions.

Files refer to this module, and so stay readable when private ones move. No name may be taken out.
"""

import sys
from typing import Any

from poptorch import _blocks, options

_PRIVATE: dict[str, type] = {
    "PopartOptions": options._PopartOptions,
    "JitOptions": options._JitOptions,
    "PrecisionOptions": options._PrecisionOptions,
    "TrainingOptions": options._TrainingOptions,
    "DistributedOptions": options._DistributedOptions,
    "TensorLocationOptions": options._TensorLocationOptions,
    "BlockHook": _blocks._BlockHook,
    "FunctionBlock": _blocks._FunctionBlock,
}


def named(name: str) -> Any:
    """One of the private classes above, or what `poptorch` itself has by that name; else None."""
    return _PRIVATE.get(name) or getattr(sys.modules["poptorch"], name, None)
