"""Python in place of the C++ modules that programs build against Poplar with cppimport."""

import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import popart._internal.ir as views
from popxl.graph import Graph
from popxl.tensor import Tensor
from tremula._ir import Origin

_HOOK = "cppimport.import_hook"


class _Results:
    """What a binding gives in place of its op."""

    def __init__(self, name: str, tensors: Sequence[Tensor]) -> None:
        self._name, self._tensors = name, tensors

    def outTensor(self, index: int) -> views.Tensor:
        if not 0 <= index < len(self._tensors):
            raise IndexError(f"the function for {self._name} gives no output {index}")
        return self._tensors[index]._pb_tensor


def _op_class(name: str, build: Callable[..., Any]) -> type:
    def create(
        graph: views.Graph,
        inputs: Mapping[int, str],
        outputs: Mapping[int, str],
        *args: Any,
        **kwargs: Any,
    ) -> _Results:
        kwargs.pop("settings", None)
        with Graph._from_pb(graph) as own:
            ids = (inputs.get(index) for index in range(max(inputs, default=-1) + 1))
            tensors = [None if id is None else own.get_tensor(id) for id in ids]
            made = build(*tensors, *(x for x in args if not isinstance(x, Origin)), **kwargs)
        return _Results(name, [made] if isinstance(made, Tensor) else made)

    return type(
        name, (), dict.fromkeys(["createOpInGraph", "create_op_in_graph"], staticmethod(create))
    )


def register_binding(module: str, **members: Any) -> None:
    """Supplies the C++ module with this full name. Call it before the module is imported.

    Each function among `members` stands for the op class of its name. It takes the op's input
    tensors, then the other arguments of `createOpInGraph`, and builds the outputs with `popxl.ops`.
    Classes and other values become members as they are.
    """
    made = sys.modules[module] = types.ModuleType(module)
    for name, value in members.items():
        is_op = callable(value) and not isinstance(value, type)
        setattr(made, name, _op_class(name, value) if is_op else value)


def _needs_poplar(source: bytes) -> bool:
    is_module = b"cppimport" in source.partition(b"\n")[0]  # That is how cppimport tells.
    return is_module and (b"popart" in source or b"poplar" in source)


class _Guard(importlib.abc.MetaPathFinder):
    """Refuses a binding that needs Poplar, before cppimport can try to compile it."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name == _HOOK and (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            spec.loader = _HookLoader(name, str(spec.origin))
            return spec
        for folder in (path or sys.path) if _HOOK in sys.modules else ():
            source = Path(folder, name.rpartition(".")[2] + ".cpp")
            if source.is_file() and _needs_poplar(source.read_bytes()):
                raise ImportError(
                    f"{source} is a C++ custom op, which needs Poplar. Write it with popxl.ops, "
                    f'and supply it with popxl.register_binding("{name}", ...)'
                )
        return None


class _HookLoader(importlib.machinery.SourceFileLoader):
    """cppimport puts its own finder first."""

    def exec_module(self, module: types.ModuleType) -> None:
        super().exec_module(module)
        guard_imports()


def guard_imports() -> None:
    sys.meta_path[:] = [_Guard(), *(x for x in sys.meta_path if not isinstance(x, _Guard))]
