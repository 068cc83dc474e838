"""A captured model, compiled: its step, its session, and the call that runs them."""

import difflib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, empty_like
from tqdm import tqdm

import tremula
from popart._options import for_compiler
from poptorch import _settings
from poptorch._logging import logger
from poptorch._replicas import Slot, group_of_each
from poptorch._tensor_names import Names, tensor_names
from poptorch.enums import OutputMode
from poptorch.options import Options
from poptorch.poptorch_core import Error
from tremula import _ir
from tremula._session import Session
from tremula._step import Anchor, Optimizer, Returns, Role, Step
from tremula.torch.capture import Capture
from tremula.torch.structure import unflatten
from tremula.torch.tensors import torch_dtype

_RETURNS = {
    OutputMode.All: Returns.ALL,
    OutputMode.Final: Returns.FINAL,
    OutputMode.EveryN: Returns.EVERY_N,
    OutputMode.Sum: Returns.SUM,
}


class _Input(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    sent_as: torch.dtype
    nbytes: int


@functools.cache
def _announce(device: str) -> None:
    logger.info("Tremula stands in for the IPU: models run on its '%s' back end", device)


def _packer(structure: Any, count: int) -> Callable[[list[Tensor]], Any]:
    """Builds what the model returns, the usual shapes with no walk."""
    marks = [torch.empty(0) for _ in range(count)]
    sample = unflatten(structure, marks)
    if isinstance(sample, Tensor):
        return operator.itemgetter(0)
    if type(sample) in (tuple, list) and list(map(id, sample)) == list(map(id, marks)):
        return type(sample)
    return functools.partial(unflatten, structure)


class Executable:
    def __init__(
        self,
        capture: Capture,
        examples: Sequence[Tensor],
        options: Options,
        optimizer: Optimizer | None,
        groups: dict[str, tuple[int, ...]],
    ) -> None:
        """`examples` have the shapes of a whole call's inputs. `groups` is by weight."""
        self.capture, self.options, self.optimizer = capture, options, optimizer
        self.settings = _settings.session_options(options)
        self._groups = groups
        self._batches = options.device_iterations * options.Training.gradient_accumulation
        _settings.apply_to_graph(capture, options, self.settings)
        anchors = self._anchors()
        # Inference needs nothing from other processes.
        processes = options.Distributed.numProcesses if optimizer else 1
        self._replicas = options.replication_factor * processes
        self._first_replica = options.replication_factor * options.Distributed.processId
        self.step = Step(
            capture.module,
            anchors,
            iterations=options.device_iterations,
            accumulation=options.Training.gradient_accumulation,
            replicas=self._replicas,
            optimizer=optimizer,
            **(_settings.training_arguments(capture, options, self.settings) if optimizer else {}),
        )
        self.session = self._compile()
        self.weights = {
            name: self.slot(self.step.variable(x), name) for name, x in capture.variables.items()
        }
        self._plan_inputs(examples)
        self._plan_outputs(anchors)
        self.anchored: dict[str, Tensor] = {}
        self.runs = 0
        self.started = self.ended = 0.0

    def _compile(self) -> Session:
        layout = "Graph compilation: {percentage:3.0f}%|{bar}| [{elapsed}]"
        hidden = not self.options._show_compilation_progress_bar
        first = self._first_replica if self.optimizer else 0
        place = {"first_replica": first, "total_replicas": self._replicas}
        with tqdm(total=100, bar_format=layout, disable=hidden) as bar:
            session = Session(
                self.step.module,
                replicas=self.options.replication_factor,
                disabled_passes=_settings.disabled_passes(self.options),
                on_progress=lambda percent: bar.update(percent - bar.n),
                **for_compiler(self.settings) | place,
            )
        _announce(session.device)
        return session

    def slot(self, variable: _ir.Tensor, weight: str) -> Slot:
        """For a variable that is grouped as this weight is."""
        return Slot(self.session, variable, self._groups.get(weight, ()), self._first_replica)

    def _trained(self) -> list[str]:
        groups = self.optimizer.groups if self.optimizer else ()
        return [weight.name for group in groups for weight in group.weights]

    def changing_weights(self) -> set[str]:
        return {*self._trained(), *self.capture.updated}

    @functools.cached_property
    def names(self) -> Names:
        method = self.optimizer.method if self.optimizer else None
        return tensor_names(self.capture, self._trained(), method)

    def _anchors(self) -> list[Anchor]:
        """The outputs, the inputs that the model changes, and then the user's anchors."""
        usual = _RETURNS[self.options.output_mode], self.options.output_return_period
        wanted: list[Any] = [(y, Role.VALUE, *usual) for y in self.capture.outputs]
        wanted += [(x,) for x in self.capture.changed_inputs.values()]
        for name, _, mode, period in self.options.anchored_tensors.values():
            if name not in self.names:
                near = difflib.get_close_matches(name, self.names)
                raise Error(f"no tensor to anchor is named {name!r}; the nearest names are {near}")
            wanted.append(
                self.names[name] + ((_RETURNS[mode], period) if mode in _RETURNS else usual)
            )
        return [Anchor(f"output/{index}", *fields) for index, fields in enumerate(wanted)]

    def _transfers(self, returns: Returns, period: int) -> int:
        """How many results of an anchor one call gives."""
        counts = {Returns.ALL: self._batches, Returns.EVERY_N: self._batches // period}
        return int(counts.get(returns, 1) * self.options.replication_factor)

    def transfer_counts(self) -> tuple[int, int]:
        """How many times one call reads each input, and writes each output."""
        usual = _RETURNS[self.options.output_mode], self.options.output_return_period
        return self._transfers(Returns.ALL, 1), self._transfers(*usual)

    def _plan_inputs(self, examples: Sequence[Tensor]) -> None:
        options, self._inputs = self.options, []
        for x, declared in zip(examples, self.capture.inputs, strict=True):
            kind = torch_dtype(declared.dtype)
            size = x.numel() * options.input_group_size * kind.itemsize
            self._inputs.append(_Input(x.shape, x.dtype, kind, size))
        self._rows = group_of_each(
            options.input_cgt, options.input_group_size, options.replication_factor
        )
        self.synthetic = int(self.settings.syntheticDataMode)
        self._adapts = bool(self.synthetic) or options.input_group_size > 1
        self._made_up: dict[_Input, Tensor] = {}

    def _plan_outputs(self, anchors: list[Anchor]) -> None:
        streams = {(s.name, s.is_output): s for s in self.session.streams}
        self._outputs = []
        for anchor in anchors:
            stream, count = streams[anchor.name, True], self._transfers(*anchor[3:])
            shape = stream.shape
            shape = shape if count == 1 else (count * math.prod(shape[:1]), *shape[1:])
            # Making a tensor like another is the quickest way. This one's pages stay untouched.
            template = torch.empty(shape, dtype=torch_dtype(stream.dtype), device="cpu")
            self._outputs.append((template, template.nbytes))
        keys = [(x.name, False) for x in self.capture.inputs] + [(a.name, True) for a in anchors]
        keys += self.capture.callbacks
        order = [keys.index(key) for key in streams]
        self._callbacks = list(self.capture.callbacks.values())
        self._arrange: Any = tuple
        if order != list(range(len(keys))):
            self._arrange = lambda bindings: tuple([bindings[index] for index in order])
        self._has_extras = len(anchors) > len(self.capture.outputs)
        self.pack = _packer(self.capture.structure, len(self.capture.outputs))

    def _adapt(self, x: Tensor, form: _Input) -> Tensor:
        if self.synthetic:
            if form not in self._made_up:
                made = self._made_up[form] = torch.zeros(form.shape, dtype=form.sent_as)
                if self.synthetic > 1 and made.is_floating_point():
                    made.normal_(generator=torch.Generator().manual_seed(len(self._made_up)))
            x = self._made_up[form]
        x = x.to("cpu", form.sent_as)
        if self.options.input_group_size > 1:
            x = x.reshape(self._batches, max(self._rows) + 1, -1)[:, self._rows]
        return x.contiguous()

    def run(self, inputs: Sequence[Any]) -> list[Tensor] | None:
        """Gives the flat outputs; or None, doing nothing, if the inputs are not the expected ones.

        Small models spend much of their time here.
        """
        bindings: list[Any] = []
        sent = []
        for x, form in zip(inputs, self._inputs):  # noqa: B905
            shape, dtype, sent_as, size = form
            if not isinstance(x, Tensor) or x.shape != shape or x.dtype is not dtype:
                return None
            if sent_as is not dtype or self._adapts or not (x.is_cpu and x.is_contiguous()):
                x = self._adapt(x, form)
                sent.append(x)
            bindings.append((x.data_ptr(), size))
        results = []
        for template, size in self._outputs:
            y = empty_like(template)
            results.append(y)
            bindings.append((y.data_ptr(), size))
        bindings += self._callbacks
        self.runs += 1
        self.started = perf_counter()
        try:
            self.session.run(self._arrange(bindings))
        except tremula.Error as error:
            raise Error(str(error)) from None
        self.ended = perf_counter()
        if self._has_extras:
            self._take_extras(inputs, results)
        return results

    def _take_extras(self, inputs: Sequence[Tensor], results: list[Tensor]) -> None:
        extras = iter(results[len(self.capture.outputs) :])
        del results[len(self.capture.outputs) :]
        leaders = [self._rows.index(row) for row in range(max(self._rows) + 1)]
        for index, value in zip(self.capture.changed_inputs, extras, strict=False):
            if value.numel():
                value = value.reshape(self._batches, len(self._rows), -1)[:, leaders]
                inputs[index].detach().copy_(value.reshape(inputs[index].shape))
        self.anchored = dict(zip(self.options.anchored_tensors, extras, strict=True))
