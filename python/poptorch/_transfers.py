"""Between a call's tensors and a session's streams: what is sent, and what comes back.

Results are new row-major tensors, as from an IPU, whatever their strides were in the model.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, NamedTuple

import torch
from torch import Tensor, empty_like

from poptorch._groups import grouping_of
from poptorch._utils import require
from poptorch.enums import OutputMode
from poptorch.options import Options
from poptorch.poptorch_core import Error
from tremula import _core, _ir
from tremula._session import Stream
from tremula._step import Anchor, Returns, Role
from tremula.torch.capture import Capture
from tremula.torch.effects import Stored
from tremula.torch.inputs import overlaps, write_back
from tremula.torch.layouts import Layout
from tremula.torch.structure import unflatten
from tremula.torch.tensors import numpy_dtype, torch_dtype
from tremula.torch.weights import Weights

_RETURNS = {
    OutputMode.All: Returns.ALL,
    OutputMode.Final: Returns.FINAL,
    OutputMode.EveryN: Returns.EVERY_N,
    OutputMode.Sum: Returns.SUM,
}
_NARROW_INTEGERS = {torch.int64: torch.int32, torch.uint64: torch.uint32}
ShortCut = Callable[[tuple[Any, ...]], list[Tensor] | None]
Lookup = Callable[[str], tuple[_ir.Tensor | None, Role]]


class _Input(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    sent_as: torch.dtype
    nbytes: int


def _packer(structure: Any, count: int) -> Callable[[list[Tensor]], Any]:
    """Builds what the model returns, the usual shapes with no walk."""
    marks = [torch.empty(0) for _ in range(count)]
    sample = unflatten(structure, marks)
    if isinstance(sample, Tensor):
        return operator.itemgetter(0)
    if type(sample) in (tuple, list) and list(map(id, sample)) == list(map(id, marks)):
        return type(sample)
    return functools.partial(unflatten, structure)


def first_batch(x: Tensor, options: Options) -> Tensor:
    """The part of a call's input that the model sees first."""
    count, rows = options._batches_per_call(), x.shape[0] if x.ndim else 1
    require(
        rows % count == 0,
        f"an input of shape {list(x.shape)} cannot be split into {count} batches: its first axis "
        f"must hold {options.device_iterations} device iterations x "
        f"{options.Training.gradient_accumulation} accumulated gradients x "
        f"{options.replication_factor // options.input_group_size} replicas x the batch size",
    )
    return x[: rows // count] if count > 1 else x


def _narrowed(y: _ir.Tensor) -> _ir.Tensor:
    if not (kind := _NARROW_INTEGERS.get(torch_dtype(y.dtype))):
        return y
    attrs = {"to": numpy_dtype(kind), "checked": 1}
    origin = y.producer.origin._replace(name="result") if y.producer else _ir.Origin("result")
    return y.graph.add_op("Cast", [y], attrs, origin=origin).outputs[0]


def _narrowed_on_host(x: Tensor, what: str) -> Tensor:
    """For the few tensors that the graph cannot narrow itself."""
    narrow = x.to(_NARROW_INTEGERS.get(x.dtype, x.dtype))
    if narrow is not x and (wrong := narrow.to(x.dtype) != x).any():
        raise Error(f"{what} has the value {x[wrong][0]}, which is out of range for {narrow.dtype}")
    return narrow


def narrow_results(capture: Capture, options: Options) -> None:
    """64-bit integers come back in 32 bits. A sum is narrowed later, when it is complete."""
    if options.output_mode != OutputMode.Sum:
        capture.outputs = list(map(_narrowed, capture.outputs))


def anchors(capture: Capture, options: Options, lookup: Lookup) -> list[Anchor]:
    """The outputs, the inputs that the model changes, what it stores, and the user's anchors."""
    usual = _RETURNS[options.output_mode], options.output_return_period
    wanted: list[Any] = [(y, Role.VALUE, *usual) for y in capture.outputs]
    wanted += [(x,) for x in capture.changed_inputs.values()]
    for value, _, is_per_batch, _ in capture.effects.stored:
        wanted.append((value, Role.VALUE, Returns.ALL if is_per_batch else Returns.FINAL))
    for name, _, mode, period in options.anchored_tensors.values():
        wanted.append(lookup(name) + ((_RETURNS[mode], period) if mode in _RETURNS else usual))
    return [Anchor(f"output/{index}", *fields) for index, fields in enumerate(wanted)]


class Transfers:
    def __init__(
        self,
        capture: Capture,
        examples: Sequence[Tensor],
        options: Options,
        anchors: list[Anchor],
        weights: Weights,
        synthetic: int,
    ) -> None:
        """`examples` have the shapes and types of a whole call's inputs."""
        self._capture, self._options, self._weights = capture, options, weights
        self._batches = options.device_iterations * options.Training.gradient_accumulation
        self.synthetic = synthetic
        self._plan_inputs(examples)
        self._plan_outputs(anchors)
        self.pack = _packer(capture.structure, len(capture.outputs))
        self.anchored: dict[str, Tensor] = {}
        self._stored: list[Tensor] = []
        self.times = [0.0, 0.0]  # When the last run started and ended.

    def _count(self, returns: Returns, period: int) -> int:
        """How many results of an anchor one call gives."""
        counts = {Returns.ALL: self._batches, Returns.EVERY_N: self._batches // period}
        return int(counts.get(returns, 1) * self._options.replication_factor)

    def by_stream(self, streams: Sequence[Stream], anchors: list[Anchor]) -> list[int]:
        """How many transfers one call makes on each."""
        if len(streams) != len(self._capture.module.main.inputs) + len(anchors):
            raise Error("a model that runs a part on the host cannot be exported")
        outputs = {anchor.name: self._count(anchor.returns, anchor.period) for anchor in anchors}
        return [outputs[x.name] if x.is_output else self._batches for x in streams]

    def counts(self) -> tuple[int, int]:
        """How many times one call reads each input, and writes each output."""
        usual = _RETURNS[self._options.output_mode], self._options.output_return_period
        return self._count(Returns.ALL, 1), self._count(*usual)

    def _plan_inputs(self, examples: Sequence[Tensor]) -> None:
        options, layouts, self._inputs = self._options, self._capture.layouts, []
        self._is_split = options._batches_per_call() > 1
        if self._is_split and (layouts.windows or layouts.offsets):
            raise Error(
                "the model uses where an input lies in its storage, through as_strided or "
                "storage_offset, and that differs for each batch of a call. clone() the input first"
            )
        forms = [(x.shape, x.dtype) for x in examples]
        forms += [(torch.Size([w.length]), examples[w.input].dtype) for w in layouts.windows]
        for (shape, dtype), declared in zip(forms, self._capture.inputs, strict=True):
            kind = torch_dtype(declared.dtype)
            size = shape.numel() * options.input_group_size * kind.itemsize
            self._inputs.append(_Input(shape, dtype, kind, size))
        sharing = self._capture.sharing
        self._layouts_matter = any(layouts) or any(sharing or ())
        self._needs_apart = sharing is not None and not self._layouts_matter
        if (
            self._is_split
            and sharing
            and any(x[0] in self._capture.updated for x in sharing.inputs)
        ):
            raise Error("an input shares memory with a buffer that changes; clone() the input")
        replicas = options.replication_factor
        self._grouping = grouping_of(options.input_cgt, options.input_group_size, replicas)
        self._adapts = bool(self.synthetic) or options.input_group_size > 1
        self._made_up: dict[_Input, Tensor] = {}

    def _plan_outputs(self, anchors: list[Anchor]) -> None:
        capture = self._capture
        streams = {(s.name, s.is_output): s for s in self._weights.session.streams}
        self._outputs = []
        for anchor in anchors:
            stream, count = streams[anchor.name, True], self._count(*anchor[3:])
            shape = stream.shape
            shape = shape if count == 1 else (count * math.prod(shape[:1]), *shape[1:])
            # Making a tensor like another is the quickest way. This one's pages stay untouched.
            template = torch.empty(shape, dtype=torch_dtype(stream.dtype), device="cpu")
            self._outputs.append((template, template.nbytes))
        keys = [(x.name, False) for x in capture.inputs] + [(a.name, True) for a in anchors]
        keys += capture.callbacks
        order = [keys.index(key) for key in streams]
        self._callbacks = list(capture.callbacks.values())
        self._arrange: Any = tuple
        if order != list(range(len(keys))):
            self._arrange = lambda bindings: tuple([bindings[index] for index in order])
        is_wide = any(template.dtype in _NARROW_INTEGERS for template, _ in self._outputs)
        self._has_extras = is_wide or len(anchors) > len(capture.outputs)

    def _adapt(self, x: Tensor, form: _Input) -> Tensor:
        if self.synthetic:
            if form not in self._made_up:
                made = self._made_up[form] = torch.zeros(form.shape, dtype=form.sent_as)
                if self.synthetic > 1 and made.is_floating_point():
                    made.normal_(generator=torch.Generator().manual_seed(len(self._made_up)))
            x = self._made_up[form]
        x = x.to("cpu", form.sent_as)
        if self._options.input_group_size > 1:
            x = x.reshape(self._batches, self._grouping.count, -1)[
                :, list(self._grouping.assignment)
            ]
        return x.contiguous()

    def _as_captured(self, inputs: Sequence[Any]) -> Sequence[Tensor] | None:
        """A tensor for each input of the graph, if the inputs lie in memory as it assumes."""
        layouts = self._capture.layouts
        for x, form in zip(inputs, self._inputs, strict=False):
            if not isinstance(x, Tensor) or x.shape != form.shape or x.dtype is not form.dtype:
                return None
        views = layouts.for_graph(inputs)
        if self._is_split:
            _require_separate_batches(inputs, layouts.changed)
            inputs = [first_batch(x, self._options) for x in inputs] if any(layouts) else inputs
        return views if layouts.fit(inputs) and self._weights.fit(self._capture, views) else None

    def send(self, inputs: Sequence[Any]) -> tuple[Sequence[Tensor], list[Any]] | None:
        """The tensors that a run uses, and their bindings; None if the capture is not for them."""
        if self._layouts_matter:
            if (views := self._as_captured(inputs)) is None:
                return None
            inputs = views
        bindings: list[Any] = []
        used = inputs
        for x, form in zip(inputs, self._inputs):  # noqa: B905
            shape, dtype, sent_as, size = form
            if not isinstance(x, Tensor) or x.shape != shape or x.dtype is not dtype:
                return None
            if sent_as is not dtype or self._adapts or not (x.is_cpu and x.is_contiguous()):
                x = self._adapt(x, form)
                used = [*used, x]  # It must last until the run.
            bindings.append((x.data_ptr(), size))
        if self._needs_apart:
            weights, capture = self._weights, self._capture
            is_plain = used is inputs and weights.spans(capture).are_apart(bindings)
            if not is_plain and not weights.fit(capture, inputs):
                return None
        return used, bindings

    def run(self, inputs: Sequence[Tensor], bindings: list[Any]) -> list[Tensor]:
        """Gives the flat outputs."""
        results = []
        for template, size in self._outputs:
            y = empty_like(template)
            results.append(y)
            bindings.append((y.data_ptr(), size))
        bindings += self._callbacks
        self.times[0] = monotonic()
        self._weights.run(self._arrange(bindings))
        self.times[1] = monotonic()
        if self._has_extras:
            self._take_extras(inputs, results)
        return results

    def short_cut(self, *tests: tuple[Callable[[], object], object]) -> ShortCut | None:
        """`send` and `run` in C, if they are plain, for as long as each test gives its value."""
        is_special = self._layouts_matter or self._needs_apart or self._adapts or self._has_extras
        converts = any(form.sent_as is not form.dtype for form in self._inputs)
        if is_special or converts or self._callbacks or self._arrange is not tuple:
            return None
        inputs = tuple((Tensor, form.shape, form.dtype, form.nbytes) for form in self._inputs)
        outputs = tuple((functools.partial(empty_like, x), size) for x, size in self._outputs)
        session = self._weights.session.handle
        return functools.partial(
            _core.call_with_tensors, session, tests, inputs, outputs, self.times
        )

    def _take_extras(self, inputs: Sequence[Tensor], results: list[Tensor]) -> None:
        capture = self._capture
        extras = iter(results[len(capture.outputs) :])
        results[:] = [_narrowed_on_host(y, "a result") for y in results[: len(capture.outputs)]]
        for index, value in zip(capture.changed_inputs, extras, strict=False):
            write_back(inputs[index], self._of_each_group(value).reshape(inputs[index].shape))
        self._stored = list(map(self._as_stored, capture.effects.stored, extras))
        anchored = zip(self._options.anchored_tensors, extras, strict=True)
        self.anchored = {name: _narrowed_on_host(y, f"the anchor {name}") for name, y in anchored}

    def _of_each_group(self, value: Tensor) -> Tensor:
        """Replicas that were given the same input count once."""
        leaders = [members[0] for members in self._grouping.members]
        size = value.numel() // (self._batches * self._grouping.replicas)
        return value.reshape(self._batches, self._grouping.replicas, size)[:, leaders]

    def _as_stored(self, stored: Stored, value: Tensor) -> Tensor:
        shape = stored.value.shape
        if not stored.is_per_batch:
            value = value.flatten()[: math.prod(shape)]  # The first replica's.
        elif (count := self._options._batches_per_call()) > 1:
            value, shape = self._of_each_group(value), (count * math.prod(shape[:1]), *shape[1:])
        elif self._grouping.replicas > 1:
            value = self._of_each_group(value)
        return value.reshape(shape).to(stored.dtype)

    def take_stored(self) -> list[Tensor]:
        """What the model left in Python's state in the last run."""
        stored, self._stored = self._stored, []
        return stored


def _require_separate_batches(inputs: Sequence[Tensor], changed: Sequence[int]) -> None:
    """All batches of a call are sent before the first runs, so none sees another's writes."""
    for index in changed:
        if Layout.of(inputs[index]).may_repeat():
            raise Error(f"the model changes input {index}, whose elements overlap; clone() it")
    for first, second, distance in overlaps(inputs, changed):
        x, y = inputs[first], inputs[second]
        if not _rows_are_apart(x, y, distance):
            raise Error(
                f"the model changes input {first}, whose batches overlap others of input {second}; "
                "clone() one of them"
            )


def _rows_are_apart(x: Tensor, y: Tensor, distance: int) -> bool:
    """Whether each row of `x` shares memory with no row of `y` but that of the same index."""
    if not distance and x.dtype == y.dtype and Layout.of(x)[:2] == Layout.of(y)[:2]:
        return True
    pitch = x.stride(0) * x.itemsize
    ends = Layout.of(x[0]).extent * x.itemsize, distance + Layout.of(y[0]).extent * y.itemsize
    alike = len(x) == len(y) and pitch == y.stride(0) * y.itemsize
    return alike and max(ends) - min(distance, 0) <= pitch
