"""Complex numbers, as pairs of real tensors: enough for rotary embeddings and Fourier transforms.

Nothing complex is written in place. Where PyTorch would give a view and this gives a copy, a write
to either is an error.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from tremula.torch import memory
from tremula.torch.layouts import Layout
from tremula.torch.rules.table import Rule, cast, common_type, ints, op
from tremula.torch.tracer import current, error

_COMPLEX_OF = {torch.float32: torch.complex64, torch.float64: torch.complex128}
_MAKERS = frozenset({"view_as_complex", "complex", "polar", "_fft_r2c"})
# What these do to a complex tensor, they do to each of its parts.
_LINEAR = frozenset(
    {"view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"}
    | {"permute", "transpose", "t", "select", "slice", "narrow", "split", "split_with_sizes"}
    | {"unbind", "chunk", "alias", "detach", "clone", "contiguous", "repeat", "flip", "roll"}
    | {"index", "index_select", "gather", "cat", "stack", "neg", "sum", "mean", "zeros_like"}
)
_RULES: dict[str, Rule] = {}


class Complex(Tensor):
    parts: tuple[Tensor, Tensor]
    line: tuple[str | None, int] | None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, re: Tensor, im: Tensor) -> "Complex":
        if re.dtype not in _COMPLEX_OF:
            raise error(f"complex numbers with parts of {re.dtype} are not supported")
        z = Tensor._make_wrapper_subclass(
            cls, re.shape, dtype=_COMPLEX_OF[re.dtype], device=re.device
        )
        z.parts, z.line = (re, im), current().line
        return z

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten._has_compatible_shallow_copy_type.default:
            return True
        raise error(f"{func} was given a complex tensor that has no values")


def _is_complex(x: Any) -> bool:
    return isinstance(x, Complex | complex) or (isinstance(x, torch.dtype) and x.is_complex)


def concerns(func: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if Complex in types or func._opname in _MAKERS:
        return True
    return any(map(_is_complex, args)) or any(map(_is_complex, kwargs.values()))


def rule_for(func: Any) -> Rule | None:
    if func.namespace != "aten" or any(argument.is_out for argument in func._schema.arguments):
        return None
    if func._opname in _LINEAR and func._overloadname != "dtype":
        return functools.partial(_on_parts, func)
    return _RULES.get(func._opname)


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _parts(x: Any) -> tuple[Any, Any]:
    if isinstance(x, Complex):
        return x.parts
    if isinstance(x, complex):
        return x.real, x.imag
    return x, torch.zeros_like(x) if isinstance(x, Tensor) else 0.0


def _new(re: Tensor, im: Tensor) -> Complex:
    dtype = common_type(re, im, 0.0)
    re, im = (cast(x, dtype).clone() for x in torch.broadcast_tensors(re, im))
    return Complex.of(re, im)


def _on_parts(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    if any(map(_is_complex, tree_leaves((args, kwargs)))):
        raise error(f"{func._opname} with a complex type is not supported")
    is_list = isinstance(x, list | tuple)
    halves = map(list, zip(*map(_parts, x), strict=True)) if is_list else _parts(x)
    return tree_map(Complex.of, *(func(half, *args, **kwargs) for half in halves))


def _standing_for_a_view(*tensors: Tensor) -> None:
    for x in tensors:
        current().alias(x).storage.false_view = True


@_rule("view_as_complex")
def _from_pairs(x: Tensor) -> Complex:
    return Complex.of(x.select(-1, 0), x.select(-1, 1))


@_rule("view_as_real")
def _as_pairs(z: Complex) -> Tensor:
    order = Layout.of(z.parts[0]).order
    pairs = torch.stack([part.permute(order) for part in z.parts], -1)
    _standing_for_a_view(pairs, *z.parts)
    return pairs.permute(*memory.inverse(order), -1)


@_rule("_conj conj")
def _conjugate(z: Complex) -> Complex:
    conjugate = Complex.of(z.parts[0], -z.parts[1])
    _standing_for_a_view(*conjugate.parts, *z.parts)
    return conjugate


def _viewed_in_place(view: Rule, z: Complex, *args: int) -> Complex:
    """`stft` does this to a tensor of its own."""
    other = view(z, *args)
    with torch._C._DisableTorchDispatch():
        z.data = other
    z.parts = other.parts
    return z


_rule("transpose_")(functools.partial(_viewed_in_place, torch.transpose))
_rule("squeeze_")(functools.partial(_viewed_in_place, torch.squeeze))
_rule("real")(lambda z: z.parts[0][...])
_rule("imag")(lambda z: z.parts[1][...])
_rule("resolve_conj resolve_neg")(lambda z: z)
_rule("conj_physical _conj_physical")(lambda z: _new(z.parts[0], -z.parts[1]))
_rule("complex")(_new)
_rule("polar")(lambda radius, angle: _new(radius * angle.cos(), radius * angle.sin()))
_rule("exp")(lambda z: torch.polar(z.parts[0].exp(), z.parts[1]))


@_rule("_to_copy")
def _converted(x: Tensor, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    dtype, (re, im) = dtype or x.dtype, _parts(x)
    if dtype.is_complex:
        return _new(re.to(dtype.to_real()), im.to(dtype.to_real()))
    return (re != 0) | (im != 0) if dtype == torch.bool else re.to(dtype, copy=True)


@_rule("constant_pad_nd")
def _padded(z: Complex, pads: Sequence[int], value: complex = 0) -> Complex:
    pairs = zip(z.parts, _parts(value), strict=True)
    return Complex.of(*(torch.constant_pad_nd(part, pads, fill) for part, fill in pairs))


@_rule("add")
def _sum(x: Any, y: Any, alpha: complex = 1) -> Complex:
    (a, b), (c, d) = _parts(x), _parts(y if alpha == 1 else y * alpha)
    return _new(a + c, b + d)


_rule("sub")(lambda x, y, alpha=1: _sum(x, y, -alpha))
_rule("rsub")(lambda x, y, alpha=1: _sum(y, x, -alpha))


def _product(times: Rule, x: Any, y: Any) -> Complex:
    if not _is_complex(y):
        return _new(*(times(part, y) for part in _parts(x)))
    if not _is_complex(x):
        return _new(*(times(x, part) for part in _parts(y)))
    (a, b), (c, d) = _parts(x), _parts(y)
    return _new(times(a, c) - times(b, d), times(a, d) + times(b, c))


_rule("mul")(functools.partial(_product, torch.mul))
_rule("mm bmm matmul")(functools.partial(_product, torch.matmul))


@_rule("div")
def _quotient(x: Any, y: Any) -> Complex:
    if not _is_complex(y):
        return _product(torch.div, x, y)
    size = abs(y)
    return _product(
        torch.mul, x / size, y.conjugate() / size if isinstance(y, complex) else y.conj() / size
    )


def _off_the_origin(function: Rule, z: Complex) -> Tensor:
    """Of the real and the imaginary part. At zero, PyTorch's gradient is zero."""
    re, im = z.parts
    is_zero = (re == 0) & (im == 0)
    return torch.where(is_zero, function(re, im).detach(), function(re.masked_fill(is_zero, 1), im))


_rule("abs")(functools.partial(_off_the_origin, torch.hypot))
_rule("angle")(functools.partial(_off_the_origin, lambda re, im: im.atan2(re)))


def _transform(x: Tensor, axis: int, length: int, *, inverse: bool, half: bool = False) -> Tensor:
    """With the parts along the last axis. Neither direction divides by the length."""
    length = int(length)
    y = op("DFT", x, ints(length), ints(axis), inverse=int(inverse), onesided=int(half))
    return y * length if inverse else y


def _normalised(x: Tensor, lengths: Sequence[int], normalisation: int) -> Tensor:
    """By nothing, by the root of the size, or by the size."""
    return x * math.prod(map(int, lengths)) ** (-normalisation / 2)


def _transforms(pairs: Tensor, axes: Sequence[int], *, inverse: bool) -> Tensor:
    for axis in axes:
        pairs = _transform(pairs, axis, pairs.shape[axis], inverse=inverse)
    return pairs


@_rule("_fft_r2c")
def _real_transform(x: Tensor, axes: Sequence[int], normalisation: int, half: bool) -> Complex:
    pairs = _transform(x.unsqueeze(-1), axes[-1], x.shape[axes[-1]], inverse=False, half=half)
    pairs = _transforms(pairs, axes[:-1], inverse=False)
    return _new(*_normalised(pairs, [x.shape[axis] for axis in axes], normalisation).unbind(-1))


@_rule("_fft_c2c")
def _complex_transform(
    z: Complex, axes: Sequence[int], normalisation: int, forward: bool
) -> Complex:
    pairs = _transforms(torch.stack(z.parts, -1), axes, inverse=not forward)
    return _new(*_normalised(pairs, [z.shape[axis] for axis in axes], normalisation).unbind(-1))


@_rule("_fft_c2r")
def _real_inverse(z: Complex, axes: Sequence[int], normalisation: int, length: int) -> Tensor:
    pairs = _transforms(torch.stack(z.parts, -1), axes[:-1], inverse=True)
    x = _transform(pairs, axes[-1], length, inverse=True, half=True).squeeze(-1)
    return _normalised(
        x, [*(z.shape[axis] for axis in axes[:-1]), length], normalisation
    ).contiguous()
