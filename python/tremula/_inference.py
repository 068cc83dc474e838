"""A session with the interface of `onnxruntime.InferenceSession`."""

import collections
import os
import threading
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tremula._errors import Code, Error
from tremula._inference_options import CPU_PROVIDER, RunOptions, SessionOptions, warn_of_providers
from tremula._inference_values import IOBinding, OrtValue
from tremula._onnx import Model, Value
from tremula._runner import Runner
from tremula._types import require_fit

_MOST_RUNNERS = 4  # One for each set of overridden initializers. Each packs its own weights.


class NodeArg(NamedTuple):
    """An input or an output. An unknown size is its symbol, or None."""

    name: str
    type: str
    shape: list[int | str | None]


def _described(values: list[Value]) -> list[NodeArg]:
    return [NodeArg(value.name, value.type_name or "", list(value.shape or ())) for value in values]


def _as_declared(given: Any, declared: Value) -> Any:
    """Python's own numbers and lists take the model's type. Arrays must have it."""
    if isinstance(given, OrtValue):
        return given.numpy()
    if declared.dtype is None or not isinstance(given, list | tuple | int | float):
        return given
    array = np.asarray(given)
    require_fit(array, declared.dtype, f"input '{declared.name}'")
    return array.astype(declared.dtype)


class InferenceSession:
    """An ONNX model, from a path or its bytes. Any thread may run it."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
    ) -> None:
        self._options = sess_options or SessionOptions()
        SessionOptions._refuse_unmet(self._options)  # ONNX Runtime's own options do as well.
        warn_of_providers(providers)
        self._model = Model(path_or_bytes)
        self._inputs = self._model.inputs
        self._optional_inputs = {value.name: value for value in self._model.optional_inputs}
        self._output_positions = {value.name: i for i, value in enumerate(self._model.outputs)}
        self._names = {value.name for value in self._inputs}
        self._threads = self._options.intra_op_num_threads
        self._runners: collections.OrderedDict[tuple[str, ...], Runner] = collections.OrderedDict()
        self._lock = threading.Lock()
        self._runner_for(())

    def _runner_for(self, overridden: tuple[str, ...]) -> Runner:
        with self._lock:
            if overridden not in self._runners:
                model = self._model
                for name in overridden:
                    model = model.overriding(name)
                self._runners[overridden] = Runner(model, threads=self._threads)
            self._runners.move_to_end(overridden)
            if len(self._runners) > _MOST_RUNNERS:
                self._runners.popitem(last=False)
            return self._runners[overridden]

    def _overridden_by(self, input_feed: Mapping[str, Any]) -> tuple[str, ...]:
        if input_feed.keys() == self._names:
            return ()
        if missing := [
            value.name
            for value in self._inputs
            if value.name not in input_feed and not (value.type_name or "").startswith("optional")
        ]:
            raise ValueError(
                f"Required inputs ({missing}) are missing from input feed ({list(input_feed)})."
            )
        others = sorted(input_feed.keys() - self._names)
        if unknown := [name for name in others if name not in self._optional_inputs]:
            raise Error(
                f"the model has no input '{unknown[0]}': its inputs are {sorted(self._names)}"
            )
        return tuple(others)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The outputs with these names, or else all. A sequence is a list of arrays."""
        if run_options and run_options.terminate:
            raise Error("the run's options say to terminate", Code.CANCELLED)
        known = self._output_positions
        if unknown := [name for name in output_names or () if name not in known]:
            raise Error(f"the model has no output '{unknown[0]}': its outputs are {list(known)}")
        overridden = self._overridden_by(input_feed)
        inputs = self._inputs + [self._optional_inputs[name] for name in overridden]
        outputs = self._runner_for(overridden).run(
            [_as_declared(input_feed.get(value.name), value) for value in inputs]
        )
        return [outputs[known[name]] for name in output_names] if output_names else outputs

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding()

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if not iobinding._places:
            raise Error("no output is bound")
        iobinding._keep(self.run(list(iobinding._places), iobinding._inputs, run_options))

    def get_inputs(self) -> list[NodeArg]:
        return _described(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _described(self._model.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _described(list(self._optional_inputs.values()))

    def get_modelmeta(self) -> types.SimpleNamespace:
        return types.SimpleNamespace(
            **self._model.about._asdict(), custom_metadata_map=self._model.metadata
        )

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU_PROVIDER: {}}

    def set_providers(
        self,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
    ) -> None:
        warn_of_providers(providers)
