"""A class for each op of the core's table: `AddOp`, `CallOp`, `ReluInplaceOp` and so on."""

from typing import Any

from popart._internal.ir.views import op_class
from tremula._ir import op_types


def __getattr__(name: str) -> Any:
    if name.endswith("Op") and name.removesuffix("Op").removesuffix("Inplace") in op_types():
        return op_class(name.removesuffix("Op"))
    raise AttributeError(f"the op table has nothing for {name!r}")
