"""Arguments of constructors that PopART overloads."""

from collections.abc import Iterable, Mapping
from typing import Any


def by_type(
    owner: object, keywords: Mapping[str, type], values: Iterable[Any], named: Mapping[str, Any]
) -> dict[type, Any]:
    """Sorts arguments that may come in any order, since their types differ."""
    name, kinds = type(owner).__name__, tuple(keywords.values())
    for key, value in named.items():
        if key not in keywords:
            raise TypeError(f"{name} has no argument '{key}', only {', '.join(keywords)}")
        if not isinstance(value, keywords[key]):
            raise TypeError(f"'{key}' of {name} is a {keywords[key].__name__}, not {value!r}")
    given: dict[type, Any] = {}
    for value in (*values, *named.values()):
        kind = next((x for x in kinds if isinstance(value, x)), None)
        if kind is None or kind in given:
            wanted = ", ".join(dict.fromkeys(x.__name__ for x in kinds))
            raise TypeError(f"{name} takes at most one each of {wanted}, and so not {value!r}")
        given[kind] = value
    return given
