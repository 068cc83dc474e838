"""Finds what a training model minimises."""

from collections.abc import Collection, Iterable

from tremula import _ir
from tremula.torch.errors import Error
from tremula.torch.tracer import Tracer
from tremula.torch.walks import ancestors


def _lines(losses: Iterable[_ir.Tensor]) -> str:
    origins = [loss.producer.origin for loss in losses if loss.producer]
    return ", ".join(f"{origin.file}:{origin.line}" for origin in origins)


def _outermost(losses: list[_ir.Tensor], outputs: list[_ir.Tensor]) -> _ir.Tensor:
    """The one that the others go into."""
    if len(losses) > 1:
        producers = filter(None, (loss.producer for loss in losses))
        inner = ancestors(x for op in producers for x in op.inputs if x)
        losses = [loss for loss in losses if loss not in inner]
    if len(losses) > 1:
        returned = ancestors(outputs)
        losses = [loss for loss in losses if loss in returned] or losses
    return _only(losses)


def _only(losses: list[_ir.Tensor]) -> _ir.Tensor:
    if len(losses) > 1:
        raise Error(
            f"the model has {len(losses)} unrelated losses ({_lines(losses)}); combine them, "
            "and pass the result to poptorch.identity_loss"
        )
    return losses[0]


def _is_detached(y: _ir.Tensor) -> bool:
    return y.producer is not None and y.producer.type == "Detach"


def _attached(y: _ir.Tensor) -> _ir.Tensor:
    while y.producer and _is_detached(y) and (source := y.producer.inputs[0]):
        y = source
    return y


def _gradient_path(y: _ir.Tensor, but: _ir.Tensor | None = None) -> set[_ir.Tensor]:
    """What the gradient of `y` reaches, without passing through `but`."""
    return ancestors([y], lambda x: x != but and x.dtype.kind not in "biu" and not _is_detached(x))


def _returned(
    losses: list[_ir.Tensor], outputs: Iterable[_ir.Tensor], trained: Collection[_ir.Tensor]
) -> list[_ir.Tensor]:
    """The results that are losses or arithmetic on them, less the parts and the mere reports."""
    paths = {y: path for y in outputs if not (path := _gradient_path(y)).isdisjoint(losses)}
    found = [y for y in paths if all(size == 1 for size in y.shape)] or list(paths)
    pairs = [
        (whole, part) for whole in found for part in found if part != whole and part in paths[whole]
    ]
    # A result that trains nothing but through another, such as a perplexity, reports on it.
    reports = {y for y, part in pairs if _gradient_path(y, part).isdisjoint(trained)}
    parts = {part for whole, part in pairs if whole not in reports}
    return [y for y in found if y not in reports and y not in parts]


def find_loss(tracer: Tracer, outputs: list[_ir.Tensor]) -> _ir.Tensor:
    marks = tracer.losses
    if not marks:
        raise Error(
            "a training model must compute a loss: call one of torch.nn's losses in forward(), "
            "or mark your own with poptorch.identity_loss"
        )
    declared = [loss for loss, mark in marks.items() if mark.is_declared]
    losses = declared or list(marks)
    losses = [loss for loss in losses if marks[loss].needs_gradient] or losses
    if declared:
        return _outermost(losses, outputs)
    trained = {tracer.variables[name] for name, x in tracer.tensors.items() if x.requires_grad}
    for results in outputs, map(_attached, outputs):
        if found := _returned(losses, results, trained):
            return _only(found)
    return _outermost(losses, outputs)
