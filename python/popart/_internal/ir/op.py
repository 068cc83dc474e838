"""A class for each op of the core's table: `AddOp`, `CallOp`, `ReluInplaceOp` and so on."""

from types import SimpleNamespace
from typing import Any

from popart._internal.ir._names import all_types, class_name
from popart._internal.ir._special_ops import MultiConvOptions as MultiConvOptions
from popart._internal.ir.views import op_class


def __getattr__(name: str) -> Any:
    for op_type in all_types():
        if class_name(op_type) == name:
            return op_class(op_type)
    raise AttributeError(f"the op table has nothing for {name!r}")


exchange = SimpleNamespace(
    **{
        f"{name}Op": op_class(name)
        for name in ("HostLoad", "HostStore", "RemoteLoad", "RemoteStore")
    }
)
