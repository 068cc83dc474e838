"""A captured graph, compiled: its step, its session and the session's weights."""

import difflib
import functools
from collections.abc import Mapping

from tqdm import tqdm

from popart._options import for_compiler
from poptorch import _settings, _transfers
from poptorch._logging import logger
from poptorch._tensor_names import Names, tensor_names
from poptorch.options import Options
from poptorch.poptorch_core import Error
from tremula import _ir
from tremula._replicas import Grouping
from tremula._session import Session
from tremula._step import Optimizer, Role, Step
from tremula.torch.capture import Capture
from tremula.torch.weights import Weights, volatile_variables


@functools.cache
def _announce(device: str) -> None:
    logger.info("Tremula stands in for the IPU: models run on its '%s' back end", device)


class Program:
    """It serves any capture that has the digest of the one that it was made from."""

    def __init__(
        self,
        capture: Capture,
        options: Options,
        optimizer: Optimizer | None,
        groupings: Mapping[str, Grouping],
    ) -> None:
        """`groupings` are by weight, and count the replicas of all processes."""
        self.capture, self.options, self.optimizer = capture, options, optimizer
        self.settings = _settings.session_options(options)
        self.anchors = _transfers.anchors(capture, options, self._named)
        # Inference needs nothing from other processes.
        processes = options.Distributed.numProcesses if optimizer else 1
        self._replicas = options.replication_factor * processes
        self.groupings = groupings
        self.step = Step(
            capture.module,
            self.anchors,
            iterations=options.device_iterations,
            accumulation=options.Training.gradient_accumulation,
            replicas=self._replicas,
            optimizer=optimizer,
            **(_settings.training_arguments(capture, options, self.settings) if optimizer else {}),
        )
        self.variables = {name: self.step.variable(x) for name, x in capture.variables.items()}
        self.session = self._compile()
        self.weights = Weights(self.session, per_replica=set(capture.updated))

    def _compile(self) -> Session:
        layout = "Graph compilation: {percentage:3.0f}%|{bar}| [{elapsed}]"
        options = self.options
        first = options.replication_factor * options.Distributed.processId if self.optimizer else 0
        place = {"first_replica": first, "total_replicas": self._replicas}
        hidden = not options._show_compilation_progress_bar
        with tqdm(total=100, bar_format=layout, disable=hidden) as bar:
            session = Session(
                self.step.module,
                replicas=options.replication_factor,
                disabled_passes=_settings.disabled_passes(options),
                volatile=[self.variables[name] for name in volatile_variables(self.capture)],
                on_progress=lambda percent: bar.update(percent - bar.n),
                **for_compiler(self.settings) | place,
            )
        _announce(session.device)
        return session

    @functools.cached_property
    def trained(self) -> list[str]:
        groups = self.optimizer.groups if self.optimizer else ()
        return [weight.name for group in groups for weight in group.weights]

    @functools.cached_property
    def names(self) -> Names:
        method = self.optimizer.method if self.optimizer else None
        return tensor_names(self.capture, self.trained, method)

    def _named(self, name: str) -> tuple[_ir.Tensor | None, Role]:
        if name not in self.names:
            near = difflib.get_close_matches(name, self.names)
            raise Error(f"no tensor to anchor is named {name!r}; the nearest names are {near}")
        return self.names[name]
