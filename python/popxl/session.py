"""Compiling an `Ir` and running it."""

from __future__ import annotations

import numbers
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

import popart
from popart import _options
from popart._errors import translated
from popxl import _storage, dtypes
from popxl.ir import Ir
from popxl.streams import DeviceToHostStream, HostToDeviceStream, Stream
from popxl.tensor import Constant, HostScalarTensor, Variable
from popxl.utils import to_numpy
from tremula import _session
from tremula._export import Exportable
from tremula._types import Array, Shape

h2dStreamBufferMaps = Mapping[HostToDeviceStream, HostScalarTensor]
d2hStreamBufferMaps = Mapping[DeviceToHostStream, Array]
_DEVICES = {"cpu": "Cpu", "ipu_model": "IpuModel", "ipu_hw": "Ipu"}


def _make_device(description: str, ipus: int) -> popart.DeviceInfo:
    if description == "cpu" and ipus > 1:
        raise ValueError(f"this program uses {ipus} IPUs, so ask for 'ipu_model' or 'ipu_hw'")
    if description not in _DEVICES and not description.startswith("ipu"):
        raise ValueError(
            f"the device is a DeviceInfo or one of {list(_DEVICES)}, not {description!r}"
        )
    kind = popart.DeviceType[_DEVICES.get(description, "Ipu")]
    return popart.DeviceInfo(kind, ipus, connectionType=popart.DeviceConnectionType.OnDemand)


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


class _Engine(_session.Session):
    """The core's session, and whether the host has its latest weights."""

    in_sync = True
    owner: Session  # A weak reference.

    def writeWeights(self, weights: popart.PyWeightsIO) -> None:
        graph = self.owner.ir.main_graph
        given: dict[Any, Array] = {graph.get_tensor(id): x for id, x in weights._arrays.items()}
        self.owner.write_variables_data(
            {x: to_numpy(data, copy=False) for x, data in given.items()}
        )

    def weightsFromHost(self) -> None:
        """The host's older values must not replace what has been trained."""
        if not self.in_sync:
            self.owner.weights_to_host()
        self.owner.weights_from_host()

    def areHostWeightsInSync(self) -> bool:
        return self.in_sync

    def setEngineIsLoaded(self, isLoaded: bool) -> None:
        """Sessions never displace one another from a device, so there is nothing to note."""


class Session:
    """A compiled `Ir`. Run it inside `with session:`.

    Entering the block writes the host's values of the variables to the device. Leaving it without
    an exception reads them back, unless `weights_to_host_on_exit` is off.
    """

    def __init__(
        self,
        ir: Ir,
        device_desc: str | popart.DeviceInfo = "cpu",
        weights_to_host_on_exit: bool = True,
    ) -> None:
        options = ir._pb_ir.getSessionOptions()
        _options.check(options)
        self.ir = self.ir_ = ir
        self._ir = ir._pb_ir
        self._storages = list(ir._storages)
        self._is_read_only = not all(storage.host.flags.writeable for storage in self._storages)
        self.weights_to_host_on_exit = weights_to_host_on_exit and not self._is_read_only
        first = options.globalReplicaOffset if options.enableDistributedReplicatedGraphs else 0
        self._local = range(first, first + ir.instance_replication_factor)
        self._transfers = ir.num_host_transfers
        self._extra_input_dims = _without_ones((self._transfers, len(self._local)))
        if isinstance(device_desc, str):
            device_desc = _make_device(device_desc, self._get_ipu_count())
        self._device = device_desc
        self._was_attached: list[bool] = []
        self._has_shared = False
        self._was_written = False  # Some variable, since the last run.
        self._pb_session = self._compile(options)
        self._pb_session.owner = weakref.proxy(self)
        self._streams = [ir._streams[stream.name] for stream in self._pb_session.streams]
        if self.is_attached:
            self.weights_from_host()

    def _compile(self, options: popart.SessionOptions) -> _Engine:
        self._ir.require_finished()
        self.ir._switch_scale_checks(options.throwIfLog2ScaleTensorNotInRange)
        with translated():
            for buffer in self.ir._remote_buffers:
                buffer._variable()
            return _Engine(
                self._ir.module,
                device=self._device.backend,
                replicas=len(self._local),
                **_options.for_compiler(options),
            )

    def _get_ipus_per_replica(self) -> int:
        return 1 + max((x._place[0] for x in self.ir._tensors.values() if x._place), default=0)

    def _get_ipu_count(self) -> int:
        """Devices come in powers of two."""
        return 1 << (self._get_ipus_per_replica() * len(self._local) - 1).bit_length()

    def _set_device(self, device: popart.DeviceInfo) -> None:
        self._device = device

    @property
    def is_attached(self) -> bool:
        return self._device.isAttached

    def _require_attached(self) -> None:
        if not self.is_attached:
            raise ValueError("the session is not attached; do this inside `with session:`")

    def __enter__(self) -> Self:
        was_attached = self.is_attached
        if not was_attached:
            if self._device.type == popart.DeviceType.OfflineIpu:
                self._device = _make_device("ipu_hw", self._device.numIpus)
            self._upload(self._storages)
            self._device.attach()
        self._was_attached.append(was_attached)
        return self

    def __exit__(self, exc_type: type | None, *exc: object) -> None:
        if not self._was_attached.pop():
            with self._device:
                if exc_type is None and self.weights_to_host_on_exit:
                    self.weights_to_host()

    def _upload(self, storages: list[_storage.Storage]) -> None:
        with translated():
            if storages is self._storages and not self._has_shared:
                _storage.share_first_values(self._pb_session, storages)
                self._has_shared = True
            _storage.upload(self._pb_session, storages)
            written = None if storages is self._storages else storages
            self.ir._fragments.after_upload(self._pb_session, written)
        self._was_written = True
        self._pb_session.in_sync |= storages is self._storages

    def _for_export(self) -> Exportable:
        self._require_attached()
        return Exportable(self._ir.module, self._pb_session, [self._transfers] * len(self._streams))

    def weights_from_host(self) -> None:
        self._require_attached()
        self._upload(self._storages)

    def weights_to_host(self) -> None:
        self._require_attached()
        if self._is_read_only:
            raise ValueError("weights cannot be read back, since one is a read-only memory map")
        with translated():
            self.ir._fragments.before_download(self._pb_session)
            _storage.download(self._pb_session, self._storages)
        self._pb_session.in_sync = True

    def get_tensor_data(self, tensor: Variable | Constant) -> Array:
        """The host's array for a variable, brought up to date, or a constant's value.

        Later runs may change a variable's array: copy it to keep it.
        """
        return self.get_tensors_data([tensor])[tensor]

    def get_tensors_data(self, tensors: Iterable[Variable | Constant]) -> dict[Any, Array]:
        data: dict[Any, Array] = {}
        for x in tensors:
            if isinstance(x, Variable):
                if self.is_attached and not (self._pb_session.in_sync or self._is_read_only):
                    self.weights_to_host()
                data[x] = x._storage.by_replica() if x._retrieves_all else x._storage.host
            elif isinstance(x, Constant):
                data[x] = np.asarray(x._handle.data).view(x.dtype._host)
            else:
                raise TypeError(f"only variables and constants hold data; stream {x} to the host")
        return data

    def write_variable_data(self, tensor: Variable, data: HostScalarTensor) -> None:
        self.write_variables_data({tensor: data})

    def write_variables_data(self, tensors: Mapping[Variable, HostScalarTensor]) -> None:
        """Sets variables on the host and, if attached, on the device. An error changes none."""
        arrays = {x: self._checked_value(x, data) for x, data in tensors.items()}
        for x, array in arrays.items():
            x._storage.host[...] = array
        if self.is_attached:
            self._upload([x._storage for x in arrays])

    def _checked_value(self, x: Variable, data: Any) -> Array:
        if not isinstance(x, Variable) or x._storage not in self._storages:
            raise TypeError(f"{x} is not a variable of this session")
        is_number = isinstance(data, numbers.Number) and x.dtype not in dtypes._FLOAT8
        array = to_numpy(data, x.dtype if is_number else None, downcast=False, copy=False)
        if array.dtype != x.dtype._host:
            raise TypeError(f"{x} cannot be given {array.dtype} data")
        if array.shape != x.shape_on_host:
            raise ValueError(f"{x} needs data of shape {x.shape_on_host}, not {array.shape}")
        if x._retrieves_all:
            raise NotImplementedError(
                f"{x} cannot be written: its retrieval_mode is 'all_replicas'"
            )
        if not x._storage.host.flags.writeable:
            raise ValueError(f"{x} is a read-only memory map")
        return array

    def expected_inputs(self) -> list[HostToDeviceStream]:
        return [stream for stream in self._streams if isinstance(stream, HostToDeviceStream)]

    def _expected_outputs(self) -> list[DeviceToHostStream]:
        return [stream for stream in self._streams if isinstance(stream, DeviceToHostStream)]

    def _full_input_shape(self, shape: Shape) -> Shape:
        return (*self._extra_input_dims, *shape)

    def create_host_outputs(self) -> dict[DeviceToHostStream, Array]:
        """An array of the right shape and type for each output stream."""
        outputs = self._expected_outputs()
        return {s: np.zeros(self._full_input_shape(s.shape), s.dtype._host) for s in outputs}

    def _bound(self, stream: Stream, array: Array) -> Array:
        expected = self._full_input_shape(stream.shape)
        if self._transfers > 1 and array.ndim:
            array = array[: self._transfers]
        if array.shape != expected and _without_ones(array.shape) != _without_ones(expected):
            raise ValueError(
                f"{stream} needs an array of shape {expected}, not {array.shape}: host transfers "
                f"({self._transfers}) and replicas ({len(self._local)}) come first, if above 1"
            )
        if array.dtype != stream.dtype._host:
            raise popart.popart_exception(f"{stream} cannot carry {array.dtype} data")
        return array.view(stream.dtype._core)

    def _input(self, stream: Stream, data: Any, downcast: bool) -> Array:
        if isinstance(data, np.memmap):
            data = np.asarray(data)
        narrows = downcast and stream.dtype._host.itemsize < 8
        array = to_numpy(data, None, narrows or stream.dtype is dtypes.int32, copy=False)
        return self._bound(stream, array)

    def _output(self, stream: Stream, array: Array) -> Array:
        if not (
            isinstance(array, np.ndarray) and array.flags.c_contiguous and array.flags.writeable
        ):
            raise ValueError(f"{stream} needs a writable NumPy array in row-major order")
        return self._bound(stream, array)

    def run_with_outputs(
        self,
        inputs: Mapping[HostToDeviceStream, HostScalarTensor] | None = None,
        outputs: Mapping[DeviceToHostStream, Array] | None = None,
        downcast_inputs: bool = True,
    ) -> None:
        """Runs the main graph once, and writes its results to the given arrays."""
        self._require_attached()
        given: dict[Any, Any] = {**(inputs or {}), **(outputs or {})}
        if given.keys() != set(self._streams):
            raise ValueError(
                f"missing streams: {[s for s in self._streams if s not in given]}; "
                f"streams that are not in use: {[s for s in given if s not in self._streams]}"
            )
        bindings = tuple(
            self._output(s, given[s])
            if isinstance(s, DeviceToHostStream)
            else self._input(s, given[s], downcast_inputs)
            for s in self._streams
        )
        if self._pb_session.in_sync or self._was_written:
            for storage in self._storages:
                storage.in_sync = False
        self._pb_session.in_sync = self._was_written = False
        with translated():
            self._pb_session.run(bindings)

    def run(
        self,
        inputs: Mapping[HostToDeviceStream, HostScalarTensor] | None = None,
        downcast_inputs: bool = True,
    ) -> dict[DeviceToHostStream, Array]:
        """Runs the main graph once, and gives what it stored to each output stream."""
        outputs = self.create_host_outputs()
        self.run_with_outputs(inputs, outputs, downcast_inputs)
        return outputs
