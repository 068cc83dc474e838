"""Numbers that change from call to call, as PyTorch's `SymInt`, `SymFloat` and `SymBool`.

Those classes hand each operation to a node. An integer's node holds one of the core's sizes, so the
core keeps its guards. Any other node is a formula: it can be written into the graph as a scalar
tensor, and taking its value adds a guard that is checked here.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import SymBool, SymFloat, SymInt, Tensor

from tremula import _ir
from tremula._ir import SizeFn

SYMBOLIC = SymInt, SymFloat, SymBool
# A size times a fraction with terms under this is exact as a float.
_EXACT_TERMS = 2**16
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def hint(x: Any) -> Any:
    """Its value in the call at hand, with no guard. Lists and tuples are looked into."""
    if isinstance(x, SYMBOLIC):
        return x.node.hint
    return tuple(map(hint, x)) if isinstance(x, tuple | list) else x


def fixed(x: Any) -> Any:
    """Likewise, with a guard."""
    if isinstance(x, SYMBOLIC):
        return x.node.fix()  # type: ignore[attr-defined]
    return tuple(map(fixed, x)) if isinstance(x, tuple | list) else x


def is_symbolic(x: Any) -> bool:
    if isinstance(x, SYMBOLIC):
        return not x.node.is_constant()
    return isinstance(x, tuple | list) and any(map(is_symbolic, x))


def raw(x: Any) -> Any:
    """An integer as the core takes it. Any other symbolic number is fixed."""
    if isinstance(x, SYMBOLIC):
        return x.node.size if isinstance(x, SymInt) else x.node.fix()  # type: ignore[attr-defined]
    return tuple(map(raw, x)) if isinstance(x, tuple | list) else x


def are_identical(first: Any, second: Any) -> bool:
    """For a shortcut. Unlike `==`, it makes no guard of sizes that happen to be equal, or not."""
    return bool(raw(tuple(first)) == raw(tuple(second)))


class Symbols:
    """Those of one capture."""

    def __init__(self, module: _ir.Module) -> None:
        self.module = module
        module.wrap_size = self.wrap
        self._guards: list[tuple[_Node, str]] = []
        self._floats: list[float] = []
        self.tensors: list[Tensor] = []  # Those of the floats, until the capture ends.

    def wrap(self, size: int) -> Any:
        node: Any = _Size(self, size)
        return size if node.is_constant() else SymInt(node)

    def give_float(self, value: float, tensor: Tensor) -> SymFloat:
        """The call's next float, which `tensor`, a float64 scalar, has when the graph runs."""
        self._floats.append(value)
        self.tensors.append(tensor)
        return SymFloat(_Given(self, len(self._floats) - 1))  # type: ignore[arg-type]

    def fit(self, floats: Sequence[float]) -> bool:
        """Whether another call's floats pass the guards. They are in order, so none can raise."""
        return all(repr(node.evaluate(floats)) == value for node, value in self._guards)

    def fix(self, node: _Node) -> Any:
        value = node.evaluate(self._floats)
        if node.reads_floats:
            self._guards.append((node, repr(value)))
        return value


class _Node:
    """The methods that PyTorch calls, on a number of Python's type `pytype`."""

    pytype: type
    reads_floats = False
    is_positive = False  # Known to be, with no guard of its own.
    expr = shape_env = constant = None  # PyTorch looks for those of its own nodes.

    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols

    @property
    def hint(self) -> Any:
        raise NotImplementedError

    def evaluate(self, floats: Sequence[float]) -> Any:
        """Its value for these floats. The sizes that it depends on are fixed."""
        raise NotImplementedError

    def tensor(self, of_size: Callable[[int], Tensor]) -> Tensor | float:
        """As a float64 scalar."""
        return float(self.fix())

    def fix(self, *where: object) -> Any:
        return self.symbols.fix(self)

    guard_int = guard_float = guard_bool = int_ = fix
    expect_true = guard_or_false = guard_or_true = guard_size_oblivious = expect_size = fix

    def bool_(self) -> bool:
        return bool(self.fix())

    def statically_known_true(self, *where: object) -> bool:
        return self.is_constant() and bool(self.hint)

    def is_constant(self) -> bool:
        return False

    def is_symbolic(self) -> bool:
        return not self.is_constant()

    def maybe_as_int(self) -> Any:
        return self.hint if self.is_constant() else None

    def is_int(self) -> bool:
        return self.pytype is int

    def is_float(self) -> bool:
        return self.pytype is float

    def is_bool(self) -> bool:
        return self.pytype is bool

    def is_nested_int(self) -> bool:
        return False

    def nested_int(self) -> None:
        return None

    def has_hint(self) -> bool:
        return True

    def clone(self) -> _Node:
        return self

    def _graph_repr(self) -> Any:
        """A message that is built now may be shown for other values."""
        return repr(self.hint) if self.is_constant() else "?"

    def wrap_int(self, value: Any) -> _Node:
        return _Size(self.symbols, value) if type(value) is int else _Constant(self.symbols, value)

    wrap_float = wrap_bool = wrap_int

    def __getattr__(self, name: str) -> Callable[..., _Node]:
        if name == "str":
            return self._graph_repr
        if name not in _OPERATIONS:
            raise AttributeError(name)
        return lambda *others: _apply(name, self, *others)


class _Constant(_Node):
    def __init__(self, symbols: Symbols, value: float | bool) -> None:
        super().__init__(symbols)
        self.pytype, self._value, self.is_positive = type(value), value, value > 0

    @property
    def hint(self) -> Any:
        return self._value

    def evaluate(self, floats: Sequence[float]) -> Any:
        return self._value

    def is_constant(self) -> bool:
        return True


class _Given(_Node):
    pytype, reads_floats = float, True

    def __init__(self, symbols: Symbols, index: int) -> None:
        super().__init__(symbols)
        self._index = index

    @property
    def hint(self) -> Any:
        return self.evaluate(self.symbols._floats)

    def evaluate(self, floats: Sequence[float]) -> Any:
        return floats[self._index]

    def tensor(self, of_size: Callable[[int], Tensor]) -> Tensor:
        return self.symbols.tensors[self._index]


class _Size(_Node):
    pytype = int

    def __init__(self, symbols: Symbols, size: int) -> None:
        super().__init__(symbols)
        self.size, self._ask = size, symbols.module.apply_size
        self._fixed: int | None = None

    @property
    def hint(self) -> int:
        return self._ask(SizeFn.HINT, self.size, 0)

    def evaluate(self, floats: Sequence[float]) -> int:
        if self._fixed is None:
            self._fixed = self._ask(SizeFn.FIX, self.size, 0)
        return self._fixed

    def tensor(self, of_size: Callable[[int], Tensor]) -> Tensor:
        return of_size(self.size)

    def is_constant(self) -> bool:
        return not self.symbols.module.is_expression(self.size)

    def _with(self, fn: SizeFn, size: int) -> _Size:
        return _Size(self.symbols, self._ask(fn, self.size, size))

    def add(self, other: _Size) -> _Size:
        return self._with(SizeFn.ADD, other.size)

    def mul(self, other: _Size) -> _Size:
        return self._with(SizeFn.MUL, other.size)

    def floordiv(self, other: _Size) -> _Size:
        return self._with(SizeFn.DIV, other.size)

    int_floordiv = floordiv

    def neg(self) -> _Size:
        return self._with(SizeFn.MUL, -1)

    def sub(self, other: _Size) -> _Size:
        return self.add(other.neg())

    def mod(self, other: _Size) -> _Size:
        return self.sub(self.floordiv(other).mul(other))

    def pow_by_natural(self, other: _Size) -> _Size:
        return functools.reduce(_Size.mul, [self] * other.fix(), _Size(self.symbols, 1))

    def sym_sum(self, terms: Sequence[_Size]) -> _Size:
        return functools.reduce(_Size.add, terms)

    def is_at_most(self, other: _Size) -> bool:
        return bool(self._ask(SizeFn.LE, self.size, other.size))

    def equals(self, other: _Size) -> bool:
        return bool(self._ask(SizeFn.EQ, self.size, other.size))

    def sym_min(self, other: _Size) -> _Size:
        return self if self.is_at_most(other) else other

    def sym_max(self, other: _Size) -> _Size:
        return other if self.is_at_most(other) else self

    def abs(self) -> _Size:
        return self.sym_max(self.neg())

    def floor(self) -> _Size:
        return self

    ceil = trunc = pos = floor


class _Operation(NamedTuple):
    on_numbers: Callable[..., Any]
    pytype: type | None = float  # None for an integer, which is fixed at once.
    on_tensors: Callable[..., Tensor] | None = None
    keeps_positive: bool = False


def _same(fn: Callable[..., Any], *, keeps_positive: bool = False) -> _Operation:
    return _Operation(fn, float, fn, keeps_positive)


_OPERATIONS = {
    "add": _same(operator.add, keeps_positive=True),
    "mul": _same(operator.mul, keeps_positive=True),
    "sub": _same(operator.sub),
    "neg": _same(operator.neg),
    "pos": _same(operator.pos),
    "abs": _same(operator.abs),
    "sym_float": _Operation(float, float, lambda x: x, keeps_positive=True),
    "sym_sqrt": _Operation(math.sqrt, float, torch.sqrt, keeps_positive=True),
    "sym_min": _Operation(min),
    "sym_max": _Operation(max),
    "mod": _Operation(operator.mod),
    "is_integer": _Operation(float.is_integer, bool),
    "sym_not": _Operation(operator.not_, bool),
    "sym_and": _Operation(operator.and_, bool),
    "sym_or": _Operation(operator.or_, bool),
    "ceil": _Operation(math.ceil, None),
    "floor": _Operation(math.floor, None),
    "trunc": _Operation(math.trunc, None),
    "lshift": _Operation(operator.lshift, None),
    "rshift": _Operation(operator.rshift, None),
    "bitwise_and": _Operation(operator.and_, None),
    "bitwise_or": _Operation(operator.or_, None),
    **dict.fromkeys(["pow", "float_pow"], _same(operator.pow, keeps_positive=True)),
    **dict.fromkeys(
        ["truediv", "float_truediv", "int_truediv"], _same(operator.truediv, keeps_positive=True)
    ),
    **{name: _Operation(compare, bool) for name, compare in _COMPARISONS.items()},
}


class _Formula(_Node):
    def __init__(self, name: str, operands: Sequence[_Node]) -> None:
        super().__init__(operands[0].symbols)
        self.name, self.operands, self._operation = name, operands, _OPERATIONS[name]
        self.pytype = self._operation.pytype or int
        self.reads_floats = any(x.reads_floats for x in operands)
        factors = operands[:1] if "pow" in name else operands
        self.is_positive = self._operation.keeps_positive and all(map(_is_positive, factors))

    @property
    def hint(self) -> Any:
        return self._operation.on_numbers(*(x.hint for x in self.operands))

    def evaluate(self, floats: Sequence[float]) -> Any:
        return self._operation.on_numbers(*(x.evaluate(floats) for x in self.operands))

    def tensor(self, of_size: Callable[[int], Tensor]) -> Tensor | float:
        if not self._operation.on_tensors:
            return super().tensor(of_size)
        # Where Python would raise, a tensor would give an infinity or a NaN.
        zero = self.wrap_float(0.0)
        if "div" in self.name and _apply("eq", self.operands[1], zero).fix():
            return super().tensor(of_size)
        if self.name in ("sym_sqrt", "pow", "float_pow") and not (
            _apply("gt", self.operands[0], zero).fix()
        ):
            return super().tensor(of_size)
        operands = [x.hint if x.is_constant() else x.tensor(of_size) for x in self.operands]
        is_tensor = any(isinstance(x, Tensor) for x in operands)
        return (self._operation.on_tensors if is_tensor else self._operation.on_numbers)(*operands)


class _Comparison(_Formula):
    """Of two sizes. It is asked only when its answer is needed, and fixes neither."""

    def evaluate(self, floats: Sequence[float]) -> bool:
        return self._answer

    @functools.cached_property
    def _answer(self) -> bool:
        a, b = self.operands
        assert isinstance(a, _Size)
        assert isinstance(b, _Size)
        if self.name in ("eq", "ne"):
            return a.equals(b) == (self.name == "eq")
        if self.name in ("le", "gt"):
            return a.is_at_most(b) == (self.name == "le")
        return b.is_at_most(a) == (self.name == "ge")


def _is_positive(x: _Node) -> bool:
    return not x.is_at_most(_Size(x.symbols, 0)) if isinstance(x, _Size) else x.is_positive


def _fraction(x: _Node) -> tuple[_Size, _Size] | None:
    """Integers whose quotient rounds as `x` does, as in `math.ceil(n / 2)` or `int(n * 0.5)`."""
    one = _Size(x.symbols, 1)
    if isinstance(x, _Size):
        return x, one
    if isinstance(x, _Constant) and x.is_float() and math.isfinite(x.hint):
        top, bottom = x.hint.as_integer_ratio()
        is_small = max(abs(top), bottom) < _EXACT_TERMS
        return (_Size(x.symbols, top), _Size(x.symbols, bottom)) if is_small else None
    if not isinstance(x, _Formula) or x.reads_floats:
        return None
    if x.name == "sym_float":
        return _fraction(x.operands[0])
    # Only the last operation may round.
    if not (x.name == "mul" or "div" in x.name) or any(
        isinstance(y, _Formula) and y.name != "sym_float" for y in x.operands
    ):
        return None
    a, b = map(_fraction, x.operands)
    if not a or not b or (x.name != "mul" and not _is_positive(b[0])):
        return None
    return (a[0].mul(b[0]), a[1].mul(b[1])) if x.name == "mul" else (a[0].mul(b[1]), a[1].mul(b[0]))


def _apply(name: str, *operands: _Node) -> _Node:
    first, last = operands[0], operands[-1]
    if all(x.is_constant() for x in operands):
        return first.wrap_int(_Formula(name, operands).hint)
    if name in _COMPARISONS:
        if isinstance(first, _Size) and isinstance(last, _Size):
            if first.size == last.size:
                return first.wrap_bool(name in ("eq", "le", "ge"))
            return _Comparison(name, operands)
        if first.is_positive and last.is_constant() and last.hint <= 0:
            return first.wrap_bool(name in ("ne", "gt", "ge"))
    if name in ("ceil", "floor", "trunc") and (fraction := _fraction(first)):
        top, bottom = fraction
        rounds_up = name == "ceil" or (name == "trunc" and not _is_positive(top))
        return top.neg().floordiv(bottom).neg() if rounds_up else top.floordiv(bottom)
    formula = _Formula(name, operands)
    return first.wrap_int(formula.fix()) if formula.is_int() else formula
