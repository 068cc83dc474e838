"""Logical devices. Any number of "IPUs" is available, and all of them are the chosen back end."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from popart._enums import DeviceConnectionType, DeviceSelectionCriterion, DeviceType, SyncPattern
from popart._errors import popart_exception

_TILES, _FIRST_GENERATION_TILES, _SIMULATED_TILES = 1472, 1216, 4
_VERSIONS = {
    DeviceType.Cpu: "<unknown-cpu>",
    DeviceType.Sim: "<unknown-sim>",
    DeviceType.OfflineIpu: "<offline-ipu>",
}
# As a Pod16 numbers its devices: first the single IPUs, then the pairs, and so on.
_FIRST_IDS = {1: 0, 2: 16, 4: 24, 8: 28, 16: 30}
_ALWAYS, _FULL = DeviceConnectionType.Always, SyncPattern.Full


@dataclass(eq=False)
class DeviceInfo:
    type: DeviceType
    numIpus: int = 1
    tilesPerIPU: int = _TILES
    connectionType: DeviceConnectionType = _ALWAYS
    ipuVersion: str = "ipu21"
    id: int = -1
    isAttached: bool = False
    numWorkerContexts = 6

    def __post_init__(self) -> None:
        if self.numIpus < 1:
            raise popart_exception(f"a device needs at least one IPU, not {self.numIpus}")
        self.id = _FIRST_IDS.get(self.numIpus, 0) if self.id < 0 else self.id
        self.isAttached = self.connectionType == _ALWAYS

    @property
    def backend(self) -> str | None:
        """The core's device. Hardware leaves the choice to the core."""
        return None if self.type in (DeviceType.Ipu, DeviceType.OfflineIpu) else "cpu"

    @property
    def version(self) -> str:
        return (
            self.ipuVersion
            if self.type == DeviceType.IpuModel
            else _VERSIONS.get(self.type, "tremula")
        )

    @property
    def tilesPerIpu(self) -> int:
        return self.tilesPerIPU

    @property
    def driverIds(self) -> list[int]:
        return list(range(self.numIpus))

    def attach(self) -> bool:
        if self.connectionType == DeviceConnectionType.Never:
            raise popart_exception("an offline device can compile, but cannot be attached to")
        self.isAttached = True
        return True

    tryAttachUntilTimeout = attach

    def detach(self) -> None:
        self.isAttached = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()


def _described(kind: DeviceType, options: Mapping[str, Any]) -> DeviceInfo:
    version = str(options.get("ipuVersion", "ipu2"))
    hardware_tiles = _FIRST_GENERATION_TILES if version == "ipu1" else _TILES
    tiles = hardware_tiles if kind == DeviceType.OfflineIpu else _SIMULATED_TILES
    return DeviceInfo(
        kind,
        int(options.get("numIPUs", 1)),
        int(options.get("tilesPerIPU") or tiles),
        DeviceConnectionType.Never if kind == DeviceType.OfflineIpu else _ALWAYS,
        version,
    )


class DeviceManager:
    def acquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int = 0,
        pattern: SyncPattern = _FULL,
        connectionType: DeviceConnectionType = _ALWAYS,
        selectionCriterion: DeviceSelectionCriterion = DeviceSelectionCriterion.First,
    ) -> DeviceInfo:
        if numIpus & (numIpus - 1):
            raise popart_exception(f"the number of IPUs must be a power of two, not {numIpus}")
        return DeviceInfo(DeviceType.Ipu, numIpus, tilesPerIpu or _TILES, connectionType)

    def acquireDeviceById(
        self, id: int, pattern: SyncPattern = _FULL, connectionType: DeviceConnectionType = _ALWAYS
    ) -> DeviceInfo:
        count = max((size for size, first in _FIRST_IDS.items() if first <= id), default=0)
        return DeviceInfo(DeviceType.Ipu, count, connectionType=connectionType, id=id)

    tryAcquireAvailableDevice = acquireAvailableDevice
    tryAcquireDeviceById = acquireDeviceById

    def enumerateDevices(
        self,
        pattern: SyncPattern = _FULL,
        numIpus: int = 1,
        deviceType: DeviceType = DeviceType.Ipu,
        connectionType: DeviceConnectionType = _ALWAYS,
        tilesPerIPU: int = 0,
    ) -> list[DeviceInfo]:
        device = DeviceInfo(deviceType, numIpus, tilesPerIPU or _TILES, connectionType)
        device.detach()
        return [device]

    def createCpuDevice(self) -> DeviceInfo:
        return DeviceInfo(DeviceType.Cpu, tilesPerIPU=1)

    def createIpuModelDevice(self, opts: Mapping[str, Any]) -> DeviceInfo:
        return _described(DeviceType.IpuModel, opts)

    def createSimDevice(self, opts: Mapping[str, Any]) -> DeviceInfo:
        return _described(DeviceType.Sim, opts)

    def createOfflineIPUDevice(self, opts: Mapping[str, Any]) -> DeviceInfo:
        return _described(DeviceType.OfflineIpu, opts)

    def createOfflineIpuFromDeviceInfo(self, deviceInfo: DeviceInfo) -> DeviceInfo:
        return self.createOfflineIPUDevice({**vars(deviceInfo), "numIPUs": deviceInfo.numIpus})

    def createOfflineIpuFromSystemString(self, system: str, numIpus: int) -> DeviceInfo:
        return self.createOfflineIPUDevice({"numIPUs": numIpus, "ipuVersion": system})

    def setOnDemandAttachTimeout(self, attachTimeout: int) -> None:
        """Attaching never waits."""


_SYNC_NAMES = dict(zip(SyncPattern, ("full", "singlePipeline", "replicaAndLadder"), strict=True))


def syncPatternToString(pattern: SyncPattern) -> str:
    return _SYNC_NAMES[pattern]


def syncPatternFromString(name: str) -> SyncPattern:
    for pattern in SyncPattern:
        if _SYNC_NAMES[pattern] == name:
            return pattern
    raise popart_exception(f"{name!r} is not one of {', '.join(_SYNC_NAMES.values())}")
