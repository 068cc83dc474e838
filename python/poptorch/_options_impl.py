"""The base of the option classes: named values, checked when set, that freeze on first use."""

from typing import Any, Self

from poptorch._utils import require


class OptionsDict:
    """Values are read and set as attributes. Private attributes are ordinary ones."""

    def __init__(self, **defaults: Any) -> None:
        vars(self).update(_values=defaults, _is_frozen=False)

    def checkIsFrozen(self) -> None:
        if vars(self).get("_is_frozen"):
            raise AttributeError(
                "these options are frozen, as a model or a loader uses them: change a clone()"
            )

    def _freeze(self, frozen: bool = True) -> None:
        vars(self)["_is_frozen"] = frozen
        for part in vars(self).values():
            if isinstance(part, OptionsDict):
                part._freeze(frozen)

    def _unfreeze(self) -> None:
        self._freeze(False)

    def exists(self, option: str) -> bool:
        return option in self._values

    def createOrSet(self, **values: Any) -> Self:
        self.checkIsFrozen()
        for name, value in values.items():
            kind = type(self._values.get(name, value))
            require(isinstance(value, kind), f"{name} takes {kind.__name__}, not {value!r}")
            # An enumeration's member may replace a plain integer, and the reverse.
            self._values[name] = int(value) if kind is int else value
        return self

    def set(self, **values: Any) -> Self:
        self.checkIsFrozen()
        for name in values:
            require(self.exists(name), f"{name} is none of the options {list(self._values)}")
        return self.createOrSet(**values)

    def deleteIfExists(self, option: str) -> None:
        self.checkIsFrozen()
        self._values.pop(option, None)

    def toDict(self) -> dict[str, Any]:
        return dict(self._values)

    def __getattr__(self, name: str) -> Any:
        values = vars(self).get("_values", {})
        if name not in values:
            raise AttributeError(f"{type(self).__name__} has no option {name!r}")
        return values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self.checkIsFrozen()
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            self.set(**{name: value})

    def __call__(self, option: str) -> Any:
        return getattr(self, option)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Copies are not frozen."""
        vars(self).update(state, _is_frozen=False, _values=dict(state["_values"]))

    def __repr__(self) -> str:
        parts = {k: v for k, v in vars(self).items() if isinstance(v, OptionsDict)}
        listed = ", ".join(f"{k}={v!r}" for k, v in (self._values | parts).items())
        return f"{type(self).__name__}({listed})"


def checked(value: Any, kind: type, name: str) -> Any:
    require(isinstance(value, kind), f"{name} takes {kind.__name__}, not {value!r}")
    return value
