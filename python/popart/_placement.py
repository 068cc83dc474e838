"""What a model's nodes say about IPUs, pipeline stages and recomputation."""

from collections.abc import Iterator
from typing import Any

from popart import _files
from popart._enums import RecomputeType, VirtualGraphMode
from popart._errors import popart_exception
from popart._forward import Forward
from popart._names import FILE, IPU, LINE, RECOMPUTE, STAGE
from popart._options import SessionOptions
from tremula._ir import Op, Tensor


def _nodes(forward: Forward) -> Iterator[tuple[Any, dict[str, int]]]:
    for node in _files.parse(forward.source).graph.node:
        yield node, {x.name: x.i for x in node.attribute if x.name in (IPU, STAGE, RECOMPUTE)}


def _described(node: Any) -> str:
    where = ":".join(x.s.decode() or str(x.i) for x in node.attribute if x.name in (FILE, LINE))
    return f"{node.op_type} that makes {list(node.output)}" + (f" ({where})" if where else "")


def ipus_needed(forward: Forward, options: SessionOptions) -> int:
    """For one replica. Refuses placements that an IPU could not run."""
    if options.virtualGraphMode != VirtualGraphMode.Manual:
        return 1
    ipus: dict[int, int] = {}
    stages: dict[str, int] = {}
    highest = 0
    for node, marks in _nodes(forward):
        is_folded = all(
            x in forward.scope and forward.scope[x].data is not None for x in node.output
        )
        if is_folded or any(x.HasField("g") for x in node.attribute):
            continue
        if marks.get(IPU, -1) < 0:
            raise popart_exception(
                f"virtualGraphMode is Manual, but the {_described(node)} is on no virtual graph"
            )
        highest = max(highest, marks[IPU])
        if options.enablePipelining and STAGE in marks:
            stage = marks[STAGE]
            if ipus.setdefault(stage, marks[IPU]) != marks[IPU]:
                raise popart_exception(
                    f"the {_described(node)} is on IPU {marks[IPU]}, "
                    f"but its pipeline stage {stage} is on IPU {ipus[stage]}"
                )
            if (latest := max((stages.get(x, 0) for x in node.input), default=0)) > stage:
                raise popart_exception(
                    f"the {_described(node)} is in stage {stage}, but reads from stage {latest}"
                )
            stages |= dict.fromkeys(node.output, stage)
    return highest + 1


def recomputation(forward: Forward) -> tuple[list[Op], list[Tensor]]:
    """The ops marked to be recomputed, and the tensors marked to be kept."""
    marked: dict[int, list[Tensor]] = {kind.value: [] for kind in RecomputeType}
    for node, marks in _nodes(forward):
        outputs = [forward.scope[name] for name in node.output if name in forward.scope]
        marked.get(marks.get(RECOMPUTE, 0), []).extend(outputs)
    ops = [x.producer for x in marked[RecomputeType.Recompute.value] if x.producer]
    return ops, marked[RecomputeType.Checkpoint.value]
