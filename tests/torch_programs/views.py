"""Random programs of views, strides and writes in place, through both front ends and eagerly."""

import random

import torch
from torch import nn
from torch.testing import assert_close

import poptorch

MEMORY = 96  # The elements of the storage that all inputs are views of.
MOST_ELEMENTS = 200


def _view_of(rng, name, x):
    axis, other = (rng.randrange(x.dim()) for _ in range(2)) if x.dim() else (0, 0)
    size = x.shape[axis] if x.dim() else 1
    start = rng.randrange(size)
    order = rng.sample(range(x.dim()), x.dim())
    return rng.choice(
        [
            f"{name}.transpose({axis}, {other})",
            f"{name}.permute({order})",
            f"{name}.narrow({axis}, {start}, {rng.randint(1, size - start)})",
            f"{name}.select({axis}, {start})",
            f"{name}[..., {rng.randrange(2)}::2]",
            f"{name}.unsqueeze({axis})",
            f"{name}.squeeze()",
            f"{name}.expand(2, *{name}.shape)",
            f"{name}.diagonal({rng.randint(-1, 1)}, {axis}, {other})",
            f"{name}.unfold({axis}, {rng.randint(1, 2)}, {rng.randint(1, 3)})",
            f"{name}.chunk(2, {axis})[-1]",
            f"{name}.view(-1)",
            f"{name}.view(2, -1)",
            f"{name}.detach()",
            f"{name}.as_strided([2, 2], [{rng.randint(1, 3)}, {rng.randint(1, 2)}])",
            f"{name}.as_strided({name}.shape, {name}.stride())",
            # These are views or copies, as the strides decide.
            f"{name}.reshape(-1)",
            f"{name}.reshape(-1, 2)",
            f"{name}.flatten({axis})",
            f"{name}.contiguous()",
            f"{name}.contiguous(memory_format=torch.channels_last)",
            f"{name}.to(torch.float32)",
        ]
    )


def _result_of(rng, name, other):
    return rng.choice(
        [
            f"{name} * 2",
            f"{name} + {other}",
            f"{name}.clone()",
            f"{name}.clone(memory_format=torch.contiguous_format)",
            f"{name}.relu()",
            f"{name}.flip(-1)",
            f"{name}.sum(0)",
            f"{name}.cumsum(-1)",
            f"torch.ones_like({name})",
            f"torch.where({name} > 40, {name}, 1.0)",
            f"torch.cat([{name}, {name}], -1)",
            f"{name}.long().float()",
        ]
    )


def _write_to(rng, name, other):
    return rng.choice(
        [
            f"{name}.add_({rng.randint(1, 9)})",
            f"{name}.neg_()",
            f"{name}.fill_({rng.randint(1, 9)})",
            f"{name}.copy_({other}.clone())",
            f"{name}.sub_({other}.clone())",
            f"{name}[0] = {rng.randint(1, 9)}",
            f"{name}.masked_fill_({name} > 40, 3)",
            f"{name}.view(torch.int32).bitwise_and_(0x7FFFFFFF)",
            f"{name}.view(torch.uint8)[..., 3::4].bitwise_xor_(128)",
            f"torch.mul({name}.clone(), 2, out={name})",
        ]
    )


def _repeats(x):
    places = torch.arange(x.untyped_storage().nbytes() // 4).as_strided(*_layout(x))
    return len(places.unique()) < x.numel()


def _layout(x):
    return x.shape, x.stride(), x.storage_offset()


def _input_layout(rng):
    shape = [rng.randint(1, 3) for _ in range(rng.randint(1, 4))]
    shape[-1] = rng.choice([2, 4]) if len(shape) < 4 else 2
    strides, step = [0] * len(shape), 1
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.6 else range(len(shape))
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
        if rng.random() < 0.15 and step < MEMORY // 8:
            step *= 2
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if extent > MEMORY:
        return _input_layout(rng)
    return shape, strides, rng.randint(0, min(MEMORY - extent, rng.choice([0, 8, MEMORY])))


def inputs_of(layouts, shares):
    """Also gives the memory that they are views of."""
    memories = [torch.arange(float(MEMORY)) + i for i in range(1 if shares else len(layouts))]
    views = [memories[i % len(memories)].as_strided(*layout) for i, layout in enumerate(layouts)]
    return memories, views


def generate(rng, layouts, shares):
    """Lines that PyTorch runs, and whose effects it defines; and the names to return."""
    values = {f"v{i}": x for i, x in enumerate(inputs_of(layouts, shares)[1])}
    lines = []
    for _ in range(rng.randint(6, 24)):
        name, other = rng.choice(list(values)[-3:]), rng.choice(list(values))
        name, kind, new = name if rng.random() < 0.7 else other, rng.random(), f"v{len(values)}"
        if kind < 0.3:
            if _repeats(values[name]):
                continue
            line = _write_to(rng, name, other)
        else:
            made = _view_of(rng, name, values[name]) if kind < 0.8 else _result_of(rng, name, other)
            line = f"{new} = {made}"
        scope = values | {"torch": torch}
        try:
            exec(line, scope)
        except (RuntimeError, IndexError):
            continue
        if new in scope:
            if not 0 < scope[new].numel() <= MOST_ELEMENTS:
                continue
            values[new] = scope[new]
        lines.append(line)
    return lines, rng.sample(list(values), min(len(values), 4))


def function_of(count, lines, returned):
    head = f"def program({', '.join(f'v{i}' for i in range(count))}):"
    source = "\n    ".join([head, *lines, f"return [{', '.join(returned)}]"])
    scope = {"torch": torch}
    exec(source, scope)
    return scope["program"], source


class Program(nn.Module):
    def __init__(self, function, buffer):
        """If there is a buffer, it is the function's last operand."""
        super().__init__()
        self.function = function
        self.register_buffer("buffer", buffer)

    def forward(self, *inputs):
        return self.function(*inputs, *[self.buffer] * (self.buffer is not None))


def _significant_strides(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def _sharing(tensors):
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    return [storages.index(storage) for storage in storages]


def check(seed):
    rng = random.Random(seed)
    layouts, shares = [_input_layout(rng) for _ in range(rng.randint(1, 3))], rng.random() < 0.5
    lines, returned = generate(rng, layouts, shares)
    function, source = function_of(len(layouts), lines, returned)
    # as_strided may reach outside an input, but it is refused for a buffer.
    has_buffer = rng.random() < 0.3 and "as_strided([" not in source
    broken = [*lines]
    if rng.random() < 0.5:
        broken.insert(rng.randint(0, len(lines)), "torch._dynamo.graph_break()")

    def run(prepare):
        memories, inputs = inputs_of(layouts, shares)
        call = prepare(inputs.pop() if has_buffer else None)
        call(*inputs)
        return call(*inputs), memories

    def by_poptorch(buffer):
        options = poptorch.Options().showCompilationProgressBar(False)
        return poptorch.inferenceModel(Program(function, buffer), options)

    def by_dynamo(buffer):
        torch.compiler.reset()
        model = Program(function_of(len(layouts), broken, returned)[0], buffer)
        return torch.compile(model, backend="tremula", dynamic=False)

    try:
        expected = run(lambda buffer: Program(function, buffer))
        assert_close(run(by_poptorch), expected, rtol=1e-6, atol=0)
        assert_close(actual := run(by_dynamo), expected, rtol=1e-6, atol=0)
        for facts in _sharing, lambda tensors: list(map(_significant_strides, tensors)):
            assert facts([*actual[0], *actual[1]]) == facts([*expected[0], *expected[1]])
    except Exception as error:
        error.add_note(
            f"views of seed {seed}, on {layouts}, {shares=}, {has_buffer=}:\n{source}\n{broken}"
        )
        raise
