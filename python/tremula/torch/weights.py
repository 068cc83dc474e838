"""A session's variables, bound to PyTorch's tensors: each run sees them, and changes them."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tremula import _ir, _replicas
from tremula._replicas import Grouping, HostValue
from tremula._session import Binding, Session, VariableInfo
from tremula.torch.capture import Capture
from tremula.torch.errors import Error
from tremula.torch.fingerprints import take_fingerprint
from tremula.torch.homes import Home, Writer, can_be_watched, changes, is_marked, lock
from tremula.torch.mappings import finish_loading
from tremula.torch.sharing import Spans
from tremula.torch.tensors import are_alike, to_array, torch_dtype

_plain = torch._C.DisableTorchFunction
# Those that have written since they were last fetched.
_ahead: set[weakref.ref[Weights]] = set()


def volatile_variables(capture: Capture) -> list[str]:
    """Those that a session must read afresh in every run, since no change to them would show."""
    shared = capture.sharing.names() if capture.sharing else ()
    finish_loading(x for name, x in capture.tensors.items() if name not in shared)
    return [name for name, x in capture.tensors.items() if not can_be_watched(x)]


@dataclass(slots=True)
class _Slot:
    name: str
    variable: _ir.Tensor
    info: VariableInfo
    grouping: Grouping
    home: Home
    is_apart: bool
    # Each replica that writes needs memory of its own. The first of a group has the home's. These
    # are the others, with their rows, and the home's version when they last agreed with it.
    followers: list[tuple[int, int]]
    followed: int = -1

    @property
    def has_copies(self) -> bool:
        info = self.info
        return info.is_prepared or info.is_on_device or self.home.is_staged or bool(self.followers)

    @property
    def is_opaque(self) -> bool:
        """Whether runs only read it, and a change to it might not be noticed."""
        home = self.home
        is_watched = can_be_watched(home.tensor) and not home.watch.has_strangers()
        return not (is_watched or self.info.is_written)


class Weights:
    def __init__(
        self, session: Session, *, per_replica: Collection[str] = (), is_frozen: bool = False
    ) -> None:
        """Replicas may give the variables that are `per_replica` different values.

        If it `is_frozen`, tensors whose changes might not be noticed are taken not to change.
        """
        self.session, self._per_replica, self._is_frozen = session, per_replica, is_frozen
        self._slots: dict[str, _Slot] = {}
        self._writer = Writer()
        self._is_ahead = self._is_unpublished = self._fetches_at_once = False
        # If set, what a device writes stays there until `fetch`, and this is called for that.
        self.on_needed: Callable[[], object] | None = None
        # `changes.count` when all was last in step; None if `_index` is out of date too.
        self._seen: int | None = None
        self._index()

    def bind(
        self,
        variables: Mapping[str, _ir.Tensor],
        tensors: Mapping[str, Tensor],
        groupings: Mapping[str, Grouping] = {},
        apart: Collection[str] = (),
    ) -> None:
        """A grouped tensor has a row for each group. Those in `apart` overlap other memory."""
        with lock, _plain():
            for name, variable in variables.items():
                slot, x = self._slots.get(name), tensors[name]
                if slot is None or slot.home.tensor is not x or not slot.home.is_current():
                    self._fetch_from_device()
                elif slot.is_apart == (name in apart):
                    continue
                self._attach(name, variable, x, groupings.get(name), name in apart)
            if self._seen is None:
                self._index()

    def _attach(
        self, name: str, variable: _ir.Tensor, x: Tensor, grouping: Grouping | None, is_apart: bool
    ) -> None:
        session, old = self.session, self._slots.get(name)
        grouping = grouping or Grouping.regular(session.total_replicas)
        wanted = grouping.host_shape(variable.shape)
        if x.shape not in (wanted, (grouping.count, *variable.shape)):
            raise Error(f"{name} has shape {list(x.shape)}, but the model needs {list(wanted)}")
        info = old.info if old else session.describe(variable)
        diverges = name in self._per_replica and session.replicas > 1
        is_staged = info.is_written and (is_apart or diverges or info.is_on_device)
        home = Home.of(name, x, torch_dtype(variable.dtype), grouping.count, is_staged)
        slot = _Slot(name, variable, info, grouping, home, is_apart, [])
        self._seen = None
        if info.is_written and not home.is_staged:
            home.watch.writers.add(self._writer)
        taken: set[int] = set()
        for index, replica in enumerate(session.local):
            row = grouping.assignment[replica]
            if info.is_written and row in taken:
                slot.followers.append((index, row))
            else:
                session.attach(variable, home.weights[row], index)
            taken.add(row)
        if diverges and old and old.followed == old.home.version and old.home.equals(home):
            slot.followed = home.version
        self._slots[name] = slot

    def _index(self) -> None:
        """Lists what each run looks at."""
        slots = self._slots.values()
        self._copied = [x for x in slots if x.has_copies and not (self._is_frozen and x.is_opaque)]
        self._is_unchanged: Callable[[], bool] = lambda: False
        self._watches = {slot.home.watch for slot in slots}
        self._written = [slot for slot in slots if slot.info.is_written]
        self._staged = [slot for slot in self._written if slot.home.is_staged]
        self._written_watches = {slot.home.watch for slot in self._written}
        self._versioned = [x.home.alias for x in self._written if not x.home.alias.is_inference()]
        self.is_on_device = any(slot.info.is_on_device for slot in self._written)
        self._spans: Spans | None = None
        self._seen = -1

    def spans(self, capture: Capture) -> Spans:
        if self._spans is None:
            self._spans = Spans({name: self._slots[name].home.alias for name in capture.variables})
        return self._spans

    def fit(self, capture: Capture, inputs: Sequence[Tensor]) -> bool:
        """Whether the weights and inputs share memory as they did for the capture."""
        return capture.sharing is None or self.spans(capture).sharing(inputs) == capture.sharing

    def written(self) -> list[Tensor]:
        return [slot.home.tensor for slot in self._written]

    def prepare(self) -> bool:
        """False, if a tensor no longer has the shape, strides and type that it was bound with."""
        if len(_ahead) > self._is_ahead:
            for other in [other for reference in list(_ahead) if (other := reference())]:
                if other is not self and not other._written_watches.isdisjoint(self._watches):
                    (other.on_needed or other.fetch)()
        is_same = self._seen == changes.count and self._is_unchanged()
        if is_same and (self.is_on_device or not self._is_unpublished):
            return True
        with lock, _plain():
            return self._catch_up()

    def _catch_up(self) -> bool:
        if self._is_unpublished and not self.is_on_device:
            self._publish()
        if self._seen is None or not self._is_unchanged():
            for slot in [slot for slot in self._slots.values() if not slot.home.is_current()]:
                if not are_alike(slot.home.tensor, slot.home.alias):
                    return False
                self._fetch_from_device()
                self._attach_again(slot)
        if self._seen is None:
            self._index()
        for slot in self._copied:
            slot.home.refresh()
            if slot.followed != slot.home.version:
                for replica, row in slot.followers:
                    self.session.write_variable(slot.variable, slot.home.rows[row], replica)
                slot.followed = slot.home.version
        if not self._is_unchanged():
            self._is_unchanged = take_fingerprint([x.home.tensor for x in self._slots.values()])
        # What has no mark must be looked at again, whatever the fingerprint.
        is_watched = all(is_marked(slot.home.watch.probe) for slot in self._copied)
        self._seen = changes.count if is_watched else -1
        return True

    def _attach_again(self, slot: _Slot) -> None:
        self._attach(slot.name, slot.variable, slot.home.tensor, slot.grouping, slot.is_apart)

    def run(self, bindings: tuple[Binding, ...]) -> None:
        """Runs the session. Call `prepare` first."""
        if not self._written:
            return self.session.run(bindings)
        if self.is_on_device and (self._fetches_at_once or not self._is_ahead):
            # Nothing tells us when another tensor of the same memory is read.
            with lock, _plain():
                self._fetches_at_once = any(x.has_strangers() for x in self._written_watches)
        self._mark_ahead()  # Whatever interrupts us from here on, the writes will be published.
        try:
            return self.session.run(bindings)
        finally:
            self._mark_ahead()  # A signal handler or another thread may have fetched meanwhile.
            if self.on_needed is None or self._fetches_at_once:
                self.fetch()
            elif not self.is_on_device:
                with lock, _plain():
                    self._publish()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """For other calls that read the session's variables, and write some that runs write."""
        self.prepare()
        try:
            yield
        finally:
            self._mark_ahead()
            self.fetch()

    def _mark_ahead(self) -> None:
        self._is_unpublished = True
        if not self._is_ahead:
            _ahead.add(weakref.ref(self, _ahead.discard))
            self._is_ahead = True

    def _publish(self) -> None:
        was_current = self._seen == changes.count
        self._writer.runs += 1
        for slot in self._staged:
            home = slot.home
            agrees = slot.followed == home.version
            home.publish()
            if agrees:
                slot.followed = home.version
        torch._C._increment_version(self._versioned)
        changes.count += 1
        if was_current:
            self._seen = changes.count
        self._is_unpublished = False

    def _fetch_from_device(self) -> None:
        if self._is_unpublished and self.is_on_device:
            for slot in self._written:
                slot.home.refresh()  # A change on the host stands.
            self.session.fetch()
            self._publish()

    def fetch(self) -> None:
        """Gives the tensors all that runs have written."""
        with lock, _plain():
            self._fetch_from_device()
            if self._is_unpublished:
                self._publish()
            self._is_ahead = False
            _ahead.discard(weakref.ref(self))

    def touch(self, names: Collection[str] | None = None) -> None:
        """Has the next run take these tensors' values, even if no change was noticed."""
        self.fetch()
        with lock, _plain():
            for slot in self._slots.values():
                if (names is None or slot.name in names) and not slot.home.has_moved():
                    slot.home.touch()
            changes.count += 1

    def share(self) -> None:
        """Gives each group's row the value that its first replica has. All processes must call."""
        for slot in self._slots.values():
            alias, variable = slot.home.alias, slot.variable
            rows = to_array(alias, variable.dtype).reshape(slot.grouping.count, -1).copy()
            _replicas.share(self.session, HostValue(slot.grouping, rows))
            if rows.size:
                shared = torch.frombuffer(rows.view("u1"), dtype=torch_dtype(variable.dtype))
                alias.copy_(shared.view(alias.shape))
