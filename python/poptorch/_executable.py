"""A captured model, compiled: its step, its session, and the call that runs them."""

import difflib
import functools
from collections.abc import Sequence

from torch import Tensor
from tqdm import tqdm

from popart._options import for_compiler
from poptorch import _settings, _transfers
from poptorch._logging import logger
from poptorch._replicas import Slot
from poptorch._tensor_names import Names, tensor_names
from poptorch.options import Options
from poptorch.poptorch_core import Error
from tremula import _ir
from tremula._session import Session
from tremula._step import Optimizer, Role, Step
from tremula.torch.capture import Capture


@functools.cache
def _announce(device: str) -> None:
    logger.info("Tremula stands in for the IPU: models run on its '%s' back end", device)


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
        _settings.apply_to_graph(capture, options, self.settings)
        anchors = _transfers.anchors(capture, options, self._named)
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
        self.synthetic = int(self.settings.syntheticDataMode)
        self.transfers = _transfers.Transfers(
            capture, examples, options, anchors, self.session, self.synthetic
        )
        self.run, self.pack = self.transfers.run, self.transfers.pack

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

    def _named(self, name: str) -> tuple[_ir.Tensor | None, Role]:
        if name not in self.names:
            near = difflib.get_close_matches(name, self.names)
            raise Error(f"no tensor to anchor is named {name!r}; the nearest names are {near}")
        return self.names[name]
