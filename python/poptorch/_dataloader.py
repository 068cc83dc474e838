"""Data loaders that make the batches of one call of a model, optionally ahead of time."""

import itertools
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import torch
from torch.utils import data

from poptorch._logging import logger
from poptorch._options_impl import checked
from poptorch._utils import require
from poptorch.enums import DataLoaderMode, SharingStrategy
from poptorch.options import Options
from poptorch.poptorch_core import Error
from tremula.torch.structure import flatten, unflatten

_END = object()


def _join(batches: list[Any]) -> Any:
    """Concatenates the batches' tensors, and their lists of strings."""
    first = batches[0]
    if isinstance(first, tuple | list) and first and isinstance(first[0], str | bytes):
        return type(first)(itertools.chain(*batches))
    if type(first) in (tuple, list):
        return type(first)(_join(list(parts)) for parts in zip(*batches, strict=True))
    if type(first) is dict:
        return {key: _join([batch[key] for batch in batches]) for key in first}
    columns = zip(*(flatten(batch)[0] for batch in batches), strict=True)
    return unflatten(flatten(first)[1], map(torch.cat, columns))


def _cut(batch: Any, rows: slice) -> Any:
    if isinstance(batch, tuple | list) and batch and isinstance(batch[0], str | bytes):
        return batch[rows]
    if type(batch) in (tuple, list):
        return type(batch)(_cut(part, rows) for part in batch)
    if type(batch) is dict:
        return {key: _cut(part, rows) for key, part in batch.items()}
    tensors, structure = flatten(batch)
    return unflatten(structure, [x[rows] for x in tensors])


def _combined(batches: Iterator[Any], count: int, drop_last: bool) -> Iterator[Any]:
    while (some := list(itertools.islice(batches, count))) and (
        len(some) == count or not drop_last
    ):
        yield _join(some)


def _rebatched(batches: Iterable[Any], size: int, drop_last: bool) -> Iterator[Any]:
    held, rows = [], 0
    for batch in batches:
        held.append(batch)
        rows += len(flatten(batch)[0][0])
        while rows >= size:
            whole = _join(held) if len(held) > 1 else held[0]
            rows -= size
            held = [_cut(whole, slice(size, None))] if rows else []
            yield _cut(whole, slice(size)) if rows else whole
    if rows and not drop_last:
        yield _join(held)


def _count(items: int, size: int, drop_last: bool) -> int:
    return items // size if drop_last else -(-items // size)


class _Share(data.Dataset[Any]):
    """One process's part of a data set. With `drop_last`, all parts have as many batches."""

    def __init__(self, dataset: Any, options: Options, batch: int, drop_last: bool) -> None:
        index, count = options.Distributed.processId, options.Distributed.numProcesses
        self._dataset = dataset
        self._seed = options.random_seed if options.exists("random_seed") else 0
        # It is shared, so that workers which outlive an epoch see the next one's order.
        self._order = torch.arange(len(dataset)).share_memory_()
        self._spare = len(dataset) % (batch * count) if drop_last else 0
        sizes = [len(part) for part in self._order[self._spare :].tensor_split(count)]
        self._start, self._size = sum(sizes[:index]), sizes[index]
        self._epoch = 0

    def shuffle(self) -> None:
        """What one epoch leaves out comes first in the next."""
        generator = torch.Generator().manual_seed((self._seed + self._epoch) % 2**64)
        order = self._order.roll(self._spare)
        kept = self._spare if self._epoch else 0
        order[kept:] = order[kept:][torch.randperm(len(order) - kept, generator=generator)]
        used = len(order) - self._spare
        order[:used] = order[:used][torch.randperm(used, generator=generator)]
        self._order.copy_(order)
        self._epoch += 1

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        return self._dataset[int(self._order[self._start + range(self._size)[index]])]


class _Prefetch:
    """One pass over some batches, made by a thread into a bounded queue.

    The thread makes one batch, and the others once `wanted` is set.
    """

    def __init__(self, batches: Iterator[Any], depth: int) -> None:
        self._queue = queue.Queue[tuple[Any, BaseException | None]](depth)
        self._stopping = False
        self.wanted = threading.Event()
        self._thread = threading.Thread(target=self._fill, args=[batches], daemon=True)
        self._thread.start()
        self._next = [self._receive()]

    def _fill(self, batches: Iterator[Any]) -> None:
        try:
            while not self._stopping:
                self._queue.put((next(batches), None))
                self.wanted.wait()
        except BaseException as error:
            self._queue.put((None, error))

    def _receive(self) -> Any:
        batch, error = self._queue.get()
        if not error:
            return batch
        self._queue.put((None, StopIteration()))
        if isinstance(error, StopIteration):
            return _END
        logger.error("loading a batch failed", exc_info=error)
        raise Error(f"loading a batch raised {type(error).__name__}: {error}") from error

    def take(self) -> Any:
        batch = self._next.pop() if self._next else self._receive()
        if batch is _END:
            raise StopIteration
        return batch

    def stop(self) -> None:
        self._stopping = True
        self.wanted.set()
        while self._thread.is_alive() and self._thread is not threading.current_thread():
            if not self._queue.empty():
                self._queue.get()
            self._thread.join(0.001)


class _Pass:
    """An iterator over a source that can make one pass at a time."""

    def __init__(self, source: Any, take: Callable[[], Any]) -> None:
        self._source, self._take = source, take
        self._number = source._passes = vars(source).get("_passes", 0) + 1
        self._has_ended = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._has_ended:
            raise StopIteration
        if self._number != self._source._passes:
            raise Error(
                "another pass over this loader began before this one ended. An asynchronous "
                "loader, or one with persistent workers, makes one at a time: use two loaders"
            )
        try:
            return self._take()
        except StopIteration:
            self._has_ended = True
            raise


class AsynchronousDataAccessor:
    """Loads up to `buffer_size` items ahead, in a thread, while the model runs.

    A running model does not hold the interpreter's lock, so no process is needed, and the
    arguments that tune one have no effect. The first item is loaded at once.
    """

    def __init__(
        self,
        dataset: Any,
        buffer_size: int = 3,
        miss_sleep_time_in_ms: float = 0.1,
        load_indefinitely: bool = True,
        early_preload: bool = False,
        sharing_strategy: SharingStrategy = SharingStrategy.ForkServer,
        rebatched_size: int | None = None,
    ) -> None:
        if isinstance(dataset, DataLoader) and dataset._accessor is not None:
            raise Error("this DataLoader is asynchronous already")
        require(buffer_size > 0, f"buffer_size must be above 0, not {buffer_size}")
        require(rebatched_size is None or rebatched_size > 1, "rebatched_size must be above 1")
        self._dataset, self._depth, self.rebatched_size = dataset, buffer_size, rebatched_size
        self._drop_last = dataset.drop_last if isinstance(dataset, DataLoader) else True
        self._stop: Any = None
        self._start()
        if early_preload:
            self._pass.wanted.set()

    def _start(self) -> None:
        self.terminate()
        batches = iter(self._dataset)
        if self.rebatched_size:
            batches = _rebatched(batches, self.rebatched_size, self._drop_last)
        self._pass = _Prefetch(batches, self._depth)
        self._stop, self._is_fresh = weakref.finalize(self, self._pass.stop), True

    def terminate(self) -> None:
        """Stops loading."""
        if self._stop:
            self._stop()
        self._stop, self._is_fresh = None, False

    def __len__(self) -> int:
        if not self.rebatched_size:
            return len(self._dataset)
        rows = len(self._dataset) * getattr(self._dataset, "batch_size", 1)
        return _count(rows, self.rebatched_size, self._drop_last)

    def __iter__(self) -> Iterator[Any]:
        if not self._is_fresh:
            self._start()
        self._pass.wanted.set()
        self._is_fresh = False
        return _Pass(self, self.__next__)

    def __next__(self) -> Any:
        if not self._stop:
            raise StopIteration
        return self._pass.take()


class _Batches:
    """A loader's batches as it makes them synchronously. It does not keep the loader alive."""

    def __init__(self, loader: "DataLoader") -> None:
        self._loader = weakref.proxy(loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader._batches())


class DataLoader(data.DataLoader[Any]):
    """`batch_size` is the micro batch. Each item holds all the micro batches of one call.

    Among several processes, each gets its own part of a map-style data set.
    """

    def __init__(
        self,
        options: Options,
        dataset: data.Dataset[Any],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: Mapping[str, Any] | None = None,
        rebatched_worker_size: int | None = None,
        batch_sampler: Iterable[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._accessor: AsynchronousDataAccessor | None = None
        self._options = checked(options, Options, "DataLoader")
        options._freeze()
        shared = auto_distributed_partitioning and options.Distributed.numProcesses > 1
        count = options._batches_per_call()
        self._keeps_last, self._joined, self._rebatches = not drop_last, 1, False
        if batch_sampler is not None:
            if batch_size != 1 or shuffle or shared:
                raise Error(
                    "a batch_sampler goes with neither batch_size, shuffle nor "
                    "auto_distributed_partitioning"
                )
            batch_size, self._joined = getattr(batch_sampler, "batch_size", 1), count
        self._combined_batch_size = size = batch_size and batch_size * count
        streamed = isinstance(dataset, data.IterableDataset)
        if streamed and num_workers > 1 and "worker_init_fn" not in kwargs:
            logger.warning("each worker reads the whole IterableDataset unless it splits itself")
        self._shuffles_share = shared and bool(shuffle)
        if shared:
            require(not streamed, "an IterableDataset needs auto_distributed_partitioning=False")
            require(size, "auto_distributed_partitioning needs a batch_size")
            seeded = options.exists("random_seed")
            require(seeded or not shuffle, "processes shuffle alike only after Options.randomSeed")
            dataset, shuffle = _Share(dataset, options, size or 1, drop_last), False
        if batch_sampler is not None:
            kwargs |= {"batch_sampler": batch_sampler}
        elif (
            size and mode != DataLoaderMode.Sync and (mode != DataLoaderMode.Async or not drop_last)
        ):
            part = rebatched_worker_size or size
            require(part <= size, f"rebatched_worker_size is over the combined batch size, {size}")
            self._rebatches = streamed or part != size
            kwargs |= {"batch_size": part, "drop_last": drop_last and not self._rebatches}
        else:
            kwargs |= {"batch_size": size, "drop_last": drop_last and size is not None}
        if persistent_workers is None:
            persistent_workers = bool(num_workers)
        kwargs |= {"num_workers": num_workers, "persistent_workers": persistent_workers}
        super().__init__(dataset, shuffle=shuffle, **kwargs)
        if mode != DataLoaderMode.Sync:
            self._accessor = AsynchronousDataAccessor(_Batches(self), **(async_options or {}))

    @property
    def options(self) -> Options:
        return self._options

    @property
    def combinedBatchSize(self) -> int | None:
        """How many samples one call of the model takes."""
        return self._combined_batch_size

    def terminate(self) -> None:
        """Stops loading ahead."""
        if self._accessor is not None:
            self._accessor.terminate()

    def __len__(self) -> int:
        if self._rebatches:
            samples = len(self.dataset)  # type: ignore[arg-type]
            return _count(samples, self._combined_batch_size or 1, not self._keeps_last)
        return _count(super().__len__(), self._joined, not self._keeps_last)

    def _batches(self) -> Iterator[Any]:
        if self._shuffles_share and isinstance(self.dataset, _Share):
            self.dataset.shuffle()
        batches = super().__iter__()
        if self._rebatches:
            return _rebatched(batches, self._combined_batch_size or 1, not self._keeps_last)
        return (
            _combined(batches, self._joined, not self._keeps_last) if self._joined > 1 else batches
        )

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._accessor is not None:
            return iter(self._accessor)
        batches = self._batches()
        return _Pass(self, batches.__next__) if self.persistent_workers else batches
