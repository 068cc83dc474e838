"""The table of rules, and the words in which they are written.

A rule takes an ATen op's arguments and returns its results. It calls `op` to add to the graph, and
may call PyTorch too. One rule serves an op's in-place and `out=` forms as well.
"""

import functools
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from tremula._types import Array
from tremula.torch import memory
from tremula.torch.symbols import SYMBOLIC, fixed, is_symbolic
from tremula.torch.tensors import StandIn
from tremula.torch.tracer import Operand, current, error

Number = bool | int | float  # Or, under `torch.compile`, a symbolic one.
Value = Tensor | Number
Rule = Callable[..., Any]
_F = TypeVar("_F", bound=Rule)

# By the op's name, or by "name.overload". Outside ATen, by "namespace::name".
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def family(function: Rule, variants: dict[str, Any]) -> None:
    """Registers `function` under each key, with the key's value as its first argument."""
    for names, variant in variants.items():
        rule(names)(functools.partial(function, variant))


def ops(count: int, op_type: str, /, *operands: Operand, **attrs: Any) -> list[Tensor]:
    return current().ops(op_type, operands, count, attrs)


def op(op_type: str, /, *operands: Operand, **attrs: Any) -> Tensor:
    return current().ops(op_type, operands, 1, attrs)[0]


def ints(values: int | torch.SymInt | Sequence[int] | Array) -> Operand:
    if not is_symbolic(values):
        return np.array(values, np.int64)
    tracer = current()
    if isinstance(values, Sequence):
        return tracer.sizes(values)
    return memory.reshape(tracer, tracer.sizes([typing.cast(int, values)]), ())


def _symbolic(x: Any, dtype: torch.dtype) -> Tensor:
    """A number that changes from call to call, as a scalar."""

    def of_size(size: int) -> Tensor:
        assert tracer.symbols
        return cast(op("Identity", ints(tracer.symbols.wrap(size))), torch.float64)

    tracer = current()
    if isinstance(x, torch.SymBool) or not is_symbolic(x):
        return cast(fixed(x), dtype)
    return cast(
        op("Identity", ints(x)) if isinstance(x, torch.SymInt) else x.node.tensor(of_size), dtype
    )


def number(value: Number, dtype: torch.dtype) -> Array:
    """A float64 value that is too large for float32, in which it is held, becomes the largest."""
    held = current().dtype(dtype)
    if dtype == torch.float64 and held != np.float64 and np.isfinite(value):
        largest = float(np.finfo(held).max)
        value = min(max(value, -largest), largest)
    with np.errstate(all="ignore"):
        return np.array(value).astype(held)


def cast(x: Value, dtype: torch.dtype) -> Tensor:
    """`x` itself if it is a tensor of that type."""
    tracer = current()
    if isinstance(x, SYMBOLIC):
        return _symbolic(x, dtype)
    if not isinstance(x, Tensor):
        return tracer.wrap(tracer.literal(number(x, dtype)), dtype, known=True)
    return x if x.dtype == dtype else tracer.copy(x, dtype)


def like(x: Tensor | None, other: Tensor) -> Tensor | None:
    """Weights take the type of the activations, so float32 ones serve a float16 model."""
    return None if x is None else cast(x, other.dtype)


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def common_type(*values: Value | None) -> torch.dtype:
    """PyTorch's promotion: numbers and scalar tensors count only if of a higher category."""
    ranked: list[list[torch.dtype]] = [[], [], []]
    for x in values:
        if isinstance(x, Tensor):
            ranked[not x.dim()].append(x.dtype)
        elif isinstance(x, complex):
            raise error("complex numbers are not supported")
        elif x is not None:
            whole = torch.bool if isinstance(x, bool | torch.SymBool) else torch.int64
            is_float = isinstance(x, float | torch.SymFloat)
            ranked[2].append(torch.get_default_dtype() if is_float else whole)
    kinds = [functools.reduce(torch.promote_types, set(group)) for group in ranked if group]
    return max(kinds, key=_category)


def float_type(*values: Value) -> torch.dtype:
    dtype = common_type(*values)
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which PyTorch computes for `dtype`."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def axis_of(dim: int, x: Tensor, extra: int = 0) -> int:
    rank = max(x.dim() + extra, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"dimension {dim} is out of range for shape {tuple(x.shape)}")
    return dim % rank


def spread(values: int | Iterable[int], count: int) -> list[int]:
    """One value for each of `count` axes."""
    given = [values] if isinstance(values, int | torch.SymInt) else list(values)
    return given * count if len(given) == 1 else given


@rule("copy_")
def assign(target: Tensor, source: Value, non_blocking: bool = False) -> Tensor:
    value = cast(source, target.dtype)
    current().write(target, value if value.shape == target.shape else value.expand(target.shape))
    return target


def become(x: Tensor, other: Tensor) -> Tensor:
    """`x` takes the shape and the storage of `other`."""
    if not isinstance(x, StandIn):
        raise error("the shape of a parameter, buffer or constant cannot change in place")
    with torch._C._DisableTorchDispatch():
        x.data = other
    x.alias = current().alias(other)
    return x
