"""Opens executables of format 1, which held the captured graph and named private classes."""

import pickle
from typing import Any

import torch
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

from poptorch import stored


class Graph:
    """What is still of use in the captured graph."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        _, tensors, ops = state["module"]
        shapes = {record[0]: tuple(record[4]) for record in tensors}
        self.shapes = {name: shapes[key] for name, key in state["variables"].items()}
        self.was_in_training_mode = any(record[1] == "Dropout" for record in ops) or any(
            name.endswith("running_mean") for name in state["updated"]
        )

    def modes(self, model: torch.nn.Module, trains: bool) -> dict[str, bool]:
        """The format did not say which modes the graph was captured in, and the model may have
        been switched before it was saved. So the graph's own ops have the last word."""
        parts = dict(model.named_modules())
        telling = [name for name, x in parts.items() if isinstance(x, _DropoutNd | _NormBase)]
        modes = {name: part.training for name, part in parts.items()}
        if not model.training:
            if trains and (self.was_in_training_mode or not telling):
                return dict.fromkeys(modes, True)
            if not self.was_in_training_mode:
                return dict.fromkeys(modes, False)
        return modes if self.was_in_training_mode else modes | dict.fromkeys(telling, False)


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("poptorch._capture.model", "Capture"):
            return Graph
        is_private = module.startswith("poptorch.") and "._" in f"{module}.{name}"
        return (is_private and stored.named(name.lstrip("_"))) or super().find_class(module, name)
