"""Tremula, a whole-graph compiler and runtime for neural networks.

Programs use it through `popart`, `popxl` or `poptorch`.
"""

from tremula import _core
from tremula._errors import Code, Error

__all__ = ["Code", "Error", "__version__"]
__version__: str = _core.version()
