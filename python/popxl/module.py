"""The base of classes that build a graph."""

from typing import Any


class Module:
    """Subclass it, define `build`, and pass an instance to `Ir.create_graph`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.build(*args, **kwargs)

    def build(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define build()")
