"""The back end behind `torch.compile(model, backend="tremula")`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tremula.torch.errors import Error
from tremula.torch.executables import Options
from tremula.torch.parts import Parts


def _options(mode: str | None, given: dict[str, Any]) -> Options:
    """Inductor's modes and other options are checked, and have no effect."""
    given = {name.replace("-", "_"): value for name, value in given.items()}
    if mode or given.keys() - Options._fields:
        from torch import _inductor

        _inductor.list_mode_options(mode)
        if unknown := given.keys() - {*Options._fields, *_inductor.list_options()}:
            raise Error(f"torch.compile has no option {min(unknown)!r}")
    from torch._inductor import config

    return Options(
        check_floating_point=bool(given.get("check_floating_point")),
        freezing=bool(given.get("freezing", config.freezing)),
    )


def compile_graph(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    parts = Parts(graph, _options(mode, options or {}))
    elsewhere = {
        str(x.device)
        for x in example_inputs
        if isinstance(x, Tensor) and not (x.is_cpu or x.is_meta)
    }

    def refuse(*args: Any) -> None:
        raise Error(f"the tremula back end takes CPU tensors, not ones on {min(elsewhere)}")

    return refuse if elsewhere else parts
