"""The three ways to get an executor."""

from collections.abc import Callable

import torch

from poptorch import _saving, _wrapping
from poptorch._executor import PoplarExecutor
from poptorch._utils import require
from poptorch.enums import ConnectionType
from poptorch.options import Options

_Model = torch.nn.Module | PoplarExecutor


def _module(model: _Model) -> torch.nn.Module:
    if not isinstance(model, _Model):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    return model.model if isinstance(model, PoplarExecutor) else model


def inferenceModel(model: _Model, options: Options | None = None) -> PoplarExecutor:
    """A call of the result runs `forward`, in the mode that the model has at the first one."""
    return PoplarExecutor(_module(model), options, False)


def trainingModel(
    model: _Model, options: Options | None = None, optimizer: torch.optim.Optimizer | None = None
) -> PoplarExecutor:
    """A call of the result runs `forward`, which must compute a loss, and updates the weights."""
    model = _module(model)
    if _wrapping.isWrapped(model):
        raise RuntimeError("poptorch.trainingModel already wraps this model: destroy() it first")
    return PoplarExecutor(model, options, True, optimizer=optimizer)


def load(
    filename: _saving.FileName, edit_opts_fn: Callable[[Options], object] | None = None
) -> PoplarExecutor:
    """Restores a model that `save` or `compileAndExport` wrote. The file must be trusted."""
    program, saved = _saving.read(filename, with_model=True)
    require(saved, f"{filename} holds no model: wrap yours, and call its loadExecutable")
    assert saved
    options = saved.options
    if options.connection_type == ConnectionType.Never:
        options.connectionType(ConnectionType.Always).deleteIfExists("ipu_version")
    if edit_opts_fn:
        edit_opts_fn(options)
    if program.training:
        executor = trainingModel(saved.model, options, saved.optimizer)
    else:
        executor = inferenceModel(saved.model, options)
    executor._load(program)
    return executor
