"""RNN, GRU and LSTM: one op for each layer and direction."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tremula.torch.rules.creation import dropout
from tremula.torch.rules.table import cast, family, ops
from tremula.torch.tracer import error


class _Cell(NamedTuple):
    op_type: str
    gates: tuple[int, ...]  # Where PyTorch keeps each of ONNX's gates.
    attrs: dict[str, Any]


def _direction(
    cell: _Cell, x: Tensor, states: list[Tensor], weights: list[Tensor], backwards: bool
) -> list[Tensor]:
    def reordered(weight: Tensor) -> Tensor:
        gates = cast(weight, x.dtype).chunk(len(cell.gates))
        return torch.cat([gates[index] for index in cell.gates])[None]

    first, second, *biases = map(reordered, weights)
    y, *finals = ops(
        1 + len(states),
        cell.op_type,
        x,
        first,
        second,
        torch.cat(biases, 1) if biases else None,
        None,
        *(cast(state, x.dtype)[None] for state in states),
        hidden_size=second.shape[-1],
        direction="reverse" if backwards else "forward",
        **cell.attrs,
    )
    return [y[:, 0], *finals]


def _projected(x: Tensor, states: list[Tensor], weights: list[Tensor], backwards: bool) -> Any:
    """An LSTM with `proj_size`, which ONNX's lacks, step by step."""
    first, second, *biases, projection = weights
    (hidden, memory), outputs = states, []
    steps = (x @ first.t() + sum(biases)).unbind()
    for step in steps[::-1] if backwards else steps:
        enter, keep, new, show = (step + hidden @ second.t()).chunk(4, -1)
        memory = keep.sigmoid() * memory + enter.sigmoid() * new.tanh()
        hidden = (show.sigmoid() * memory.tanh()) @ projection.t()
        outputs.append(hidden)
    return torch.stack(outputs[::-1] if backwards else outputs), hidden[None], memory[None]


def _layers(
    cell: _Cell,
    x: Tensor,
    initial: Tensor | list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout_p: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    states = [initial] if isinstance(initial, Tensor) else initial
    sides = 1 + bidirectional
    each = len(weights) // (layers * sides)
    x = x.transpose(0, 1) if batch_first else x
    finals = []
    for layer in range(layers):
        x, outputs = dropout(x, dropout_p, train and layer > 0), []
        for index in range(layer * sides, (layer + 1) * sides):
            given = x, [state[index] for state in states], weights[index * each :][:each]
            backwards = bool(index % sides)
            y, *last = (
                _projected(*given, backwards) if each % 2 else _direction(cell, *given, backwards)
            )
            outputs.append(y)
            finals.append(last)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))


def _refuse_packed(cell: _Cell, *args: Any) -> None:
    raise error("a packed sequence has a shape that depends on data; pad it, and mask the result")


_CELLS = {
    "lstm": _Cell("LSTM", (0, 3, 1, 2), {}),
    "gru": _Cell("GRU", (1, 0, 2), {"linear_before_reset": 1}),
    "rnn_tanh": _Cell("RNN", (0,), {}),
    "rnn_relu": _Cell("RNN", (0,), {"activations": ["Relu"]}),
}
family(_layers, {f"{name}.input": cell for name, cell in _CELLS.items()})
family(_refuse_packed, {f"{name}.data": cell for name, cell in _CELLS.items()})
