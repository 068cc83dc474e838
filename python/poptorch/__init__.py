"""Graphcore's PopTorch API, on Tremula. docs/poptorch.md is the guide."""

# ruff: noqa: F401, F403
from poptorch import (
    _impl,
    _poplar_executor,
    enums,
    ops,
    optim,
    options,
    poptorch_core,
    profiling,
    testing,
)
from poptorch._blocks import BeginBlock, Block, BlockFunction, module_repr, removeBlocks
from poptorch._dataloader import AsynchronousDataAccessor, DataLoader
from poptorch._executor import PoplarExecutor
from poptorch._impl import createPoptorchError, isRunningOnIpu
from poptorch._logging import logger, setLogLevel
from poptorch._models import inferenceModel, load, trainingModel
from poptorch._ops import library as _library
from poptorch._tracing import (
    _OverwriteContextManager,
    registerPostCompileHook,
    registerPreCompileHook,
)
from poptorch._utils import ICustomArgParser, registerCustomArgParser
from poptorch.enums import *
from poptorch.ops import *
from poptorch.options import *
from poptorch.poptorch_core import Error, RecoverableError, UnrecoverableError

# The release of Graphcore's SDK whose API this is. Libraries check it.
__version__ = "3.4.0"


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """True: Tremula stands in for any number of IPUs."""
    return True


def ipuHardwareVersion() -> int:
    """The generation of IPU that Tremula stands in for."""
    return 2
