"""Writes ops.md from the op table and the importer: `python docs/generate_ops.py`."""

import collections
import pathlib
import textwrap
from collections.abc import Iterable

import onnx

from tremula._ir import op_types
from tremula._onnx import Model

PAGE = pathlib.Path(__file__).with_name("ops.md")
OPSET = 29

TEMPLATE = """\
# Ops

`python docs/generate_ops.py` writes this page from the code.

All front ends build graphs from one vocabulary: ONNX's ops as they are in opset {opset}, and some
of Tremula's own. The [importer](onnx.md) adapts older opsets. An attribute that an op does not
implement is refused by name. `tremula inspect model.onnx` checks a model against this page.

## ONNX ops that are supported

{supported_count} of the {count} ops in ONNX's default domain:

{supported}

## ONNX ops that are refused

| Because the op | Ops |
| --- | --- |
{refused}

## Other ops

These come from PopART's `ai.graphcore` domain, PopXL, PyTorch and training. The C API takes them by
name, and each is described where `src/ops/` defines it.

{others}
"""


def paragraph(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), 100)


def page() -> str:
    schemas = onnx.defs.get_all_schemas_with_history()
    names = sorted({s.name for s in schemas if not s.domain and s.since_version <= OPSET})
    graph = onnx.GraphProto(node=[onnx.NodeProto(op_type=name) for name in names])
    by_refusal = collections.defaultdict(list)
    for use in Model(onnx.ModelProto(graph=graph).SerializeToString()).ops:
        by_refusal[use.refusal or ""].append(use.type)
    supported = by_refusal.pop("")
    rows = (f"| {why} | `{'`, `'.join(ops)}` |" for why, ops in sorted(by_refusal.items()))
    return TEMPLATE.format(
        opset=OPSET,
        count=len(names),
        supported_count=len(supported),
        supported=paragraph(supported),
        refused="\n".join(rows),
        others=paragraph(set(op_types()) - set(names)),
    )


if __name__ == "__main__":
    PAGE.write_text(page())
