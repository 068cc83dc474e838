"""`builder.aiOnnx` and `builder.aiGraphcore`: a method for each op, made from its signature."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import onnx.defs
from onnx import AttributeProto

from popart._enums import CollectiveOperator, DataType, ReductionType, ScatterReduction
from popart._errors import popart_exception
from popart._groups import CommGroup
from popart._nodes import attribute, element_type

if TYPE_CHECKING:
    from popart.builder import Builder

_NEEDED: Any = ...
_DEBUG_NAMES = ("debugContext", "debugPrefix", "debugName", "debug_context", "name")
_KEYWORDS = ("And", "If", "Not", "Or", "Xor")


def _bind(
    method: str, defaults: Mapping[str, Any], values: Sequence[Any], named: dict[str, Any]
) -> dict[str, Any]:
    """Every parameter's value. `debugContext` comes last, unless `defaults` places it."""
    named = {_DEBUG_NAMES[0] if key in _DEBUG_NAMES else key: x for key, x in named.items()}
    bound = {**defaults, "debugContext": ""}
    given = dict(zip(bound, values, strict=False))
    faults = [f"'{key}' is given twice" for key in named if key in given]
    faults += [f"there is no '{key}'" for key in named if key not in bound]
    faults += ["there are too many"] * (len(values) > len(bound))
    usage = f"{method}({', '.join(bound)})"
    bound |= given | named
    faults += [f"'{key}' is missing" for key, value in bound.items() if value is _NEEDED]
    if faults:
        raise TypeError(f"wrong arguments for {usage}: {'; '.join(faults)}")
    return bound


@functools.cache
def schemas(domain: str, version: int) -> dict[str, onnx.defs.OpSchema]:
    """The ops of an opset, by the names of their methods."""
    history = sorted(onnx.defs.get_all_schemas_with_history(), key=lambda x: x.since_version)
    return {
        ("logical_" if x.name in _KEYWORDS else "") + x.name.lower(): x
        for x in history
        if x.domain == domain and x.since_version <= version
    }


@functools.cache
def _parameters(schema: onnx.defs.OpSchema) -> dict[str, Any]:
    """Inputs, output count, required attributes, then the others, each group in name order."""
    if schema.name == "Constant":
        return {"value": _NEEDED} | (
            {"is_value_sparse": False} if schema.since_version > 10 else {}
        )
    found = {"args": _NEEDED} if schema.max_input else {}
    if schema.min_output != schema.max_output:
        found["num_outputs"] = _NEEDED
    for item in sorted(schema.attributes.values(), key=lambda x: (not x.required, x.name)):
        if item.name != "auto_pad":
            found.setdefault(item.name, _NEEDED if item.required else None)
    return found | (
        {"debugContext": "", "auto_pad": None} if "auto_pad" in schema.attributes else {}
    )


class AiOnnx:
    def __init__(self, builder: Builder, version: int, domain: str = "") -> None:
        self._builder, self.version, self._domain = builder, version, domain

    def __str__(self) -> str:
        return f"AiOnnx{self.version}"

    def __dir__(self) -> list[str]:
        return list(schemas(self._domain, self.version))

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_") or method not in schemas(self._domain, self.version):
            raise AttributeError(f"ONNX opset {vars(self).get('version')} has no op '{method}'")
        return functools.partial(self._add, method, schemas(self._domain, self.version)[method])

    def _add(self, method: str, schema: onnx.defs.OpSchema, /, *values: Any, **named: Any) -> Any:
        if method == "constant" and values[1:] and not isinstance(values[1], int):
            values, named = values[:1], {"debugContext": values[1], **named}
        bound = _bind(method, _parameters(schema), values, named)
        inputs, name = bound.pop("args", ()), bound.pop("debugContext")
        count = bound.pop("num_outputs", schema.min_output)
        if bound.pop("is_value_sparse", False):
            raise popart_exception("sparse constants are not supported; pass a dense array")
        if not isinstance(inputs, str) and not schema.min_input <= len(inputs) <= schema.max_input:
            names = ", ".join(x.name for x in schema.inputs)
            raise popart_exception(f"{schema.name} takes the inputs ({names}), not {list(inputs)}")
        if "num_outputs" in schema.attributes and len(inputs) == 1:
            bound["num_outputs"] = count
        declared: Mapping[str, Any] = schema.attributes
        kinds = {key: int(item.type) for key, item in declared.items()}
        attributes = []
        for key, value in bound.items():
            is_empty = kinds[key] >= AttributeProto.FLOATS and value is not None and not len(value)
            if kinds[key] == AttributeProto.GRAPH:
                value = value._graph
            elif key in ("to", "dtype") and isinstance(value, str | DataType):
                value = element_type(value)
            if value is not None and (
                not is_empty or method.startswith("reduce") or key == "shape"
            ):
                attributes.append(attribute(key, value, kinds[key]))
        outputs = self._builder._add_node(
            schema.name, self._domain, inputs, count, attributes, name
        )
        return outputs[0] if schema.max_output == 1 else outputs


_MEAN = ReductionType.Mean
_WINDOW = {"axes": _NEEDED, "sizes": _NEEDED}
_COLLECTIVE = {"collectiveOperator": None, "commGroup": None}
_SCATTER = {"axis_size": _NEEDED, "axis": -1, "reduction": ScatterReduction.Sum}
_PRINT_FORMAT = {"summariseThreshold": 1000, "edgeItems": 3, "maxLineWidth": 75, "digits": 8}
_PRINT_FORMAT |= {"floatFormat": 0}
_PRINT_MARKS = {"separator": " ", "openBracket": "[", "closeBracket": "]"}
_PLAIN = """Atan2 BitwiseAnd BitwiseNot BitwiseOr BitwiseXnor BitwiseXor CopyVarUpdate Detach Expm1
    Fmod Gelu GeluErf Log1p NearbyInt Nop Remainder Round SplineWeighting Swish"""
# Each op's parameters after `args`, which are also its attributes.
GRAPHCORE_OPS: dict[str, dict[str, Any]] = {name: {} for name in _PLAIN.split()} | {
    "Abort": {"args": ()},
    "BatchNormalization": {"num_outputs": _NEEDED, "epsilon": 1e-5, "momentum": 0.9},
    "Bucketize": {"right": 0},
    "Call": {"num_outputs": _NEEDED, "callee": _NEEDED},
    "Ctc": {"reduction": _MEAN, "blank": 0, "outDataType": "UNDEFINED", "zeroInfinity": 0},
    "CtcBeamSearchDecoder": {"blank": 0, "beam_width": 100, "top_paths": 1},
    "DepthToSpace": {"blocksize": _NEEDED, "mode": "DCR"},
    "DynamicAdd": _WINDOW,
    "DynamicSlice": _WINDOW | {"noOverlap": 0},
    "DynamicUpdate": _WINDOW | {"noOverlap": 0},
    "DynamicZero": _WINDOW,
    "GroupNormalization": {"num_groups": _NEEDED, "epsilon": 1e-5},
    "GroupedGather": {"axis": 0, "group_size": 1},
    "GroupedScatterReduce": _SCATTER | {"group_size": 1, "enable_index_broadcast": 1},
    "IdentityLoss": {"reduction": _MEAN},
    "IncrementMod": {"increment": _NEEDED, "modulus": _NEEDED},
    "L1": {"lambda": _NEEDED, "reduction": _MEAN},
    "LSTM": {"outputFullSequence": 1},
    "Nll": {"reduction": _MEAN, "ignoreIndex": None, "inputIsLogProbability": 0},
    "NormalizeImage": {"scale": 1.0},
    "PackedDataBlock": dict.fromkeys(
        ("maxSequenceLengths", "resultSize", "callbackBatchSize", "callback"), _NEEDED
    ),
    "PrintTensor": {"print_gradient": 1, "debugContext": "", "title": ""}
    | _PRINT_FORMAT
    | _PRINT_MARKS,
    "ReduceMedian": {"axes": None, "keepdims": 1},
    "ReplicatedAllReduce": _COLLECTIVE,
    "ReplicatedReduceScatter": _COLLECTIVE,
    "Reshape": {"shape": _NEEDED},
    "Reverse": {"dimensions": _NEEDED},
    "Scale": {"scale": _NEEDED},
    "ScaledAdd": {"scale0": 1.0, "scale1": 1.0},
    "ScatterReduce": _SCATTER | {"enable_index_broadcast": 1},
    "SequenceSlice": {"zeroUnused": 0},
    "ShapedDropout": {"shape": _NEEDED, "ratio": 0.5},
    "Slice": {"ends": _NEEDED, "starts": _NEEDED, "axes": None},
    "Sort": {"axis": -1, "descending": 0, "stable": 0},
    "SplineBasis": {"degree": _NEEDED},
    "Subsample": {"strides": _NEEDED},
    "TensorRemap": {"remap_type": 0},
}
_SPELLED = {"Ctc": "ctcloss", "L1": "l1loss", "Nll": "nllloss"}
_SPELLED |= {"NormalizeImage": "normalize_image", "PackedDataBlock": "packedDataBlock"}
_METHODS = {_SPELLED.get(name, name.lower()): name for name in GRAPHCORE_OPS}
_OUTPUT_COUNTS = {"Abort": 0, "CtcBeamSearchDecoder": 3, "GroupNormalization": 3}
_OUTPUT_COUNTS |= dict.fromkeys(("LSTM", "ReduceMedian", "Sort", "SplineBasis"), 2)
_FLOATS = "epsilon increment lambda modulus momentum ratio scale scale0 scale1"
_CONVOLUTION_PLANNING = """availableMemoryProportions partialsTypes planType perConvReservedTiles
    cycleBackOff enableConvDithering"""
_RENAMED = {"collectiveOperator": "__collectiveOperator", "commGroup": "__collectiveCommGroup"}


def _graphcore_attribute(name: str, value: Any) -> AttributeProto:
    if isinstance(value, ReductionType | ScatterReduction):
        value = "None" if value.name == "NoReduction" else value.name
    elif isinstance(value, CommGroup):
        value = [value.type.value, value.replicaGroupSize]
    elif name == "collectiveOperator":
        value = CollectiveOperator(value)
    elif name == "outDataType":
        value = 0 if value in ("UNDEFINED", DataType.UNDEFINED) else element_type(value)
    elif name in ("callee", "callback"):
        value = value._graph
    kind = AttributeProto.FLOAT if name in _FLOATS.split() else None
    return attribute(_RENAMED.get(name, name), value, kind)


class AiGraphcoreOpset1:
    version = 1

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def __dir__(self) -> list[str]:
        return [*_METHODS, "init", "multiconv"]

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method not in _METHODS:
            raise AttributeError(f"aiGraphcore has no op '{method}'")
        return functools.partial(self._add, method, _METHODS[method])

    def _node(self, op: str, bound: dict[str, Any], count: int) -> list[str]:
        inputs, name = bound.pop("args", ()), bound.pop("debugContext")
        attributes = [_graphcore_attribute(k, v) for k, v in bound.items() if v is not None]
        return self._builder._add_node(op, "ai.graphcore", inputs, count, attributes, name)

    def _add(self, method: str, op: str, /, *values: Any, **named: Any) -> Any:
        bound = _bind(method, {"args": _NEEDED} | GRAPHCORE_OPS[op], values, named)
        if op == "Reshape" and isinstance(bound["args"], str):
            bound["args"] = [bound["args"]]
        is_list = "num_outputs" in bound or op in _OUTPUT_COUNTS
        count = bound.pop("num_outputs", _OUTPUT_COUNTS.get(op, 1))
        outputs = self._node(op.replace("GroupedScatter", "Scatter"), bound, count)
        return (outputs or None) if is_list else outputs[0]

    def init(
        self,
        shape: Sequence[int],
        data_type: DataType | int,
        init_type: int,
        batch_axis: int | str = -1,
        debugContext: str = "",
    ) -> str:
        bound = {"shape": shape, "data_type": element_type(DataType(data_type))}
        name = batch_axis if isinstance(batch_axis, str) else debugContext
        return self._node("Init", bound | {"init_type": init_type, "debugContext": name}, 1)[0]

    def multiconv(self, *values: Any, **named: Any) -> list[str]:
        """One convolution for each list of inputs. The planning arguments have no effect."""
        names = {"dilations": "dilations", "inDilations": "input_dilations", "pads": "pads"}
        names |= {"outPads": "output_pads", "strides": "strides"}
        planning = _CONVOLUTION_PLANNING.split()
        defaults = {"args": _NEEDED} | dict.fromkeys([*names, *planning], ())
        bound = _bind("multiconv", defaults, values, named)
        count, add = len(bound["args"]), self._builder._add_node
        for key in (*names, *planning[:2], planning[-1]):
            if len(bound[key]) not in (0, count):
                raise popart_exception(f"multiconv: '{key}' needs one entry for each of {count}")
        outputs = []
        for index, inputs in enumerate(bound["args"]):
            given = [attribute(names[k], bound[k][index]) for k in names if len(bound[k])]
            outputs += add("Conv", "", inputs, 1, given, bound["debugContext"])
        return outputs
