"""Which ops a model may use, as the core's importer answers."""

from collections.abc import Sequence
from types import SimpleNamespace

import onnx
from onnx import helper

from popart._opsets import GRAPHCORE_OPS, schemas
from popart.tensorinfo import OperatorIdentifier
from tremula import _onnx
from tremula._ir import op_types


def _refused(opset: int) -> set[str]:
    nodes = [onnx.NodeProto(op_type=schema.name) for schema in schemas("", opset).values()]
    imports = [helper.make_opsetid("", opset)]
    model = onnx.ModelProto(graph=onnx.GraphProto(node=nodes), opset_import=imports, ir_version=8)
    return {use.type for use in _onnx.Model(model.SerializeToString()).ops if use.refusal}


def _identifier(schema: onnx.defs.OpSchema) -> OperatorIdentifier:
    return OperatorIdentifier("ai.onnx", schema.name, schema.since_version)


def getUnsupportedOperations(opsetVersion: int) -> list[OperatorIdentifier]:
    refused = _refused(opsetVersion)
    return [_identifier(x) for x in schemas("", opsetVersion).values() if x.name in refused]


def _definition(schema: onnx.defs.OpSchema | None) -> SimpleNamespace:
    def ends(values: Sequence[onnx.defs.OpSchema.FormalParameter]) -> list[SimpleNamespace]:
        return [SimpleNamespace(name=x.name, supportedTensors=sorted(x.types)) for x in values]

    return SimpleNamespace(
        inputs=ends(schema.inputs if schema else []),
        outputs=ends(schema.outputs if schema else []),
        attributes=dict.fromkeys(
            schema.attributes if schema else (), SimpleNamespace(supportedValuesRegex="*")
        ),
    )


def getSupportedOperationsDefinition(
    includeInternal: bool,
) -> dict[OperatorIdentifier, SimpleNamespace]:
    """The internal ops are the rest of the core's table. Only ONNX's ops list their operands."""
    found: dict[OperatorIdentifier, onnx.defs.OpSchema] = {}
    for opset in range(6, onnx.defs.onnx_opset_version() + 1):
        refused = _refused(opset)
        found |= {_identifier(x): x for x in schemas("", opset).values() if x.name not in refused}
    internal = set(op_types() if includeInternal else ()) - {key.type for key in found}
    others = [OperatorIdentifier("ai.graphcore", x, 1) for x in sorted({*GRAPHCORE_OPS, *internal})]
    return {key: _definition(found.get(key)) for key in (*found, *others)}


def getSupportedOperations(includeInternal: bool) -> list[OperatorIdentifier]:
    return list(getSupportedOperationsDefinition(includeInternal))
