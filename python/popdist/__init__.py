"""Graphcore's PopDist API, for programs that a launcher starts. docs/distributed.md is the guide.

An instance is a process. A program that is started alone is one instance, and needs no MPI.
"""

import os as _os
from collections.abc import Callable as _Callable
from collections.abc import Collection as _Collection
from typing import Any as _Any

from tremula import _launchers, _processes

_is_initialized = False


def _count(variable: str) -> int:
    text = _os.getenv(variable) or "1"
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{variable} must be a whole number above 0, not {text!r}")
    return int(text)


def isPopdistEnvSet() -> bool:
    """Whether a launcher started this process, or the environment gives a number of replicas."""
    return bool(_launchers.find_launch() or _os.getenv("POPDIST_NUM_LOCAL_REPLICAS"))


def getInstanceIndex() -> int:
    return _processes.place()[0]


def getNumInstances() -> int:
    return _processes.place()[1]


def getLocalInstanceIndex() -> int:
    """The index among the instances on this machine."""
    return _processes.local_index()


def getNumLocalReplicas() -> int:
    return _count("POPDIST_NUM_LOCAL_REPLICAS")


def getNumTotalReplicas() -> int:
    return getNumLocalReplicas() * getNumInstances()


def getReplicaIndexOffset() -> int:
    """The number of this instance's first replica."""
    return getNumLocalReplicas() * getInstanceIndex()


def isUniformReplicasPerInstance() -> bool:
    return True


def getNumIpusPerReplica() -> int:
    return _count("POPDIST_NUM_IPUS_PER_REPLICA")


def checkNumIpusPerReplica(expected: int) -> bool:
    """Any number of logical IPUs will do, unless the environment gives one."""
    return not _os.getenv("POPDIST_NUM_IPUS_PER_REPLICA") or expected == getNumIpusPerReplica()


def getDeviceId(ipus_per_replica: int = 0) -> int:
    """Each instance has logical devices of its own, so all use the first."""
    return 0


def init() -> None:
    """Starts MPI if there are several instances. A session that needs it does so too."""
    global _is_initialized
    if getNumInstances() > 1:
        _processes.transport()
    _is_initialized = True


registerDefaultBackend = initializeBackend = init


def isBackendInitialized() -> bool:
    return _is_initialized


def finalizeBackend() -> None:
    """Waits for the other instances. MPI itself ends with the process."""
    global _is_initialized
    synchronize()
    _is_initialized = False


def synchronize() -> None:
    """Returns once every instance has called it."""
    if getNumInstances() > 1:
        _processes.transport().barrier()


def execute_on_instances(
    instances: _Collection[int], function: _Callable[..., _Any], *args: _Any, **kwargs: _Any
) -> _Any:
    """Calls the function on these instances while the others wait. Those get None."""
    if unknown := set(instances) - set(range(getNumInstances())):
        raise ValueError(f"there are {getNumInstances()} instances, and none is {min(unknown)}")
    result = function(*args, **kwargs) if getInstanceIndex() in instances else None
    synchronize()
    return result
