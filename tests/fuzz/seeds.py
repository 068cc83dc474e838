"""Writes the fuzzers' first inputs: `seeds.py FOLDER` fills FOLDER/onnx and FOLDER/npy.

The models are ONNX's operator cases, those of tests/ops, and a few for what neither reaches. A
byte-level fuzzer seldom changes the length of a number without breaking the file, so each also
comes with awkward sizes, attributes and inputs put in. Run it with tests/ on PYTHONPATH.
"""

import itertools
import pathlib
import random
import sys
import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from onnx_models import parse
from ops.table import Known, cases_by_op

AWKWARD = [0, 1, -1, 2, -2, 3, 13, 2**31 - 1, 2**31, -(2**31), 2**44, 2**62, 2**63 - 1, -(2**63)]
AWKWARD_FLOATS = [0.0, -1.0, 1e-30, 1e30, float("inf"), float("nan")]
VARIANTS = 12
MAX_BYTES = 4096

INPUTS = "float[2,3] x, uint32[2] i, bool c"
BODIES = [
    """y = If(c) <then_branch = t () => (p) { p = Relu(x) },
                 else_branch = f () => (q) { q = ai.graphcore.CopyVarUpdate(x, x) }>""",
    """y = Loop("", c, x) <body = b (n, go, v) => (on, w) { w = Add(v, x) on = Not(go) }>""",
    "y = Scan(x) <num_scan_inputs=1, scan_input_axes=[1], body = b (a) => (r) { r = Neg(a) }>",
    "y = ai.graphcore.Call(x) <callee = f (a) => (r) { r = Sub(a, x) }>",
    """y = ai.graphcore.PackedDataBlock(x, i, i, i, i) <maxSequenceLengths=[3], resultSize=5,
        callbackBatchSize=1, callback = f (a) => (r) { r = Neg(a) }>""",
    "y = ai.graphcore.NormalizeImage<scale=0.5>(x, x, x)",
    """y = ai.graphcore.PrintTensor<title="t", floatFormat=1, edgeItems=2, digits=3>(x)""",
    "y = ai.graphcore.ReplicatedAllReduce<__collectiveOperator=0, __collectiveCommGroup=[1,1]>(x)",
    "y = ai.graphcore.ReplicatedAllGather(x) z = ai.graphcore.ReplicatedReduceScatter(x)",
    "y = ai.graphcore.Init<shape=[2], data_type=6, init_type=1>()",
    "y = Multinomial<sample_size=2>(x) z = RandomNormal<shape=[2]>() w = RandomUniformLike(x)",
    'y = local.F<k=1>(x) } <domain: "local"> F <k> (a) => (r) { r = Softmax<axis: int = @k>(a)',
]


def as_model(case):
    values = {f"x{i}": x.value if isinstance(x, Known) else x for i, x in enumerate(case.inputs)}
    names = ["" if x is None else name for name, x in values.items()]
    arrays = [np.asarray(x) for x in values.values() if x is not None]
    domain = "" if onnx.defs.has(case.op) else "ai.graphcore"
    outputs = [f"y{i}" for i in range(case.outputs)]
    node = onnx.helper.make_node(case.op, names, outputs, domain=domain)
    for name, value in case.attrs.items():
        kind = onnx.AttributeProto.INTS if np.size(value) == 0 else None
        node.attribute.append(onnx.helper.make_attribute(name, value, attr_type=kind))
    model = parse("g () => () { }", onnx.defs.onnx_opset_version())
    model.graph.node.append(node)
    for name, x in zip(filter(None, names), arrays, strict=True):
        dtype = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, x.shape))
    return model, arrays


def originals():
    """Models, each with values for its inputs."""
    yield from ((case.model, case.data_sets[0][0]) for case in collect_testcases(None))
    yield from (as_model(case) for cases in cases_by_op().values() for case in cases)
    for body in BODIES * 4:
        yield parse(f"g ({INPUTS}) => (float y) {{ {body} }}"), []


def with_constants(original, inputs, rng):
    """Integer and one-dimensional inputs often decide shapes; any other may be folded."""
    model = onnx.ModelProto.FromString(original.SerializeToString())
    for value, data in zip(model.graph.input, inputs, strict=False):
        if not isinstance(data, np.ndarray | np.generic) or data.size > 64:
            continue
        if data.dtype.kind == "i" or data.ndim <= 1 or rng.random() < 0.5:
            model.graph.initializer.append(onnx.numpy_helper.from_array(data, value.name))
    return model


def disturb_list(values, choices, rng):
    if values and rng.random() < 0.8:
        values[rng.randrange(len(values))] = rng.choice(choices)
    elif values and rng.random() < 0.5:
        values.pop()
    else:
        values.append(rng.choice(choices))


def disturb_attribute(attribute, rng):
    if attribute.type == onnx.AttributeProto.INT:
        attribute.i = rng.choice(AWKWARD)
    elif attribute.type == onnx.AttributeProto.INTS:
        disturb_list(attribute.ints, AWKWARD, rng)
    elif attribute.type == onnx.AttributeProto.FLOAT:
        attribute.f = rng.choice(AWKWARD_FLOATS)


def disturb_tensor(tensor, rng):
    data = onnx.numpy_helper.to_array(tensor)
    if data.dtype.kind in "if":
        values = data.ravel().tolist()
        disturb_list(values, AWKWARD if data.dtype.kind == "i" else AWKWARD_FLOATS, rng)
        shape = data.shape if len(values) == data.size else len(values)
        changed = np.array(values).astype(data.dtype).reshape(shape)
        tensor.CopyFrom(onnx.numpy_helper.from_array(changed, tensor.name))


def disturb_input(value, rng):
    tensor = value.type.tensor_type
    dims = [dim.dim_value for dim in tensor.shape.dim]
    disturb_list(dims, [0, 0, 1, 1, 2, 2**31, 2**40], rng)
    dtype = tensor.elem_type if rng.random() < 0.8 else rng.randint(1, 13)
    value.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, dims))


def disturb(model, rng):
    graph = model.graph
    places = [(disturb_attribute, a) for node in graph.node for a in node.attribute]
    places += [(disturb_tensor, tensor) for tensor in graph.initializer]
    places += [(disturb_input, value) for value in graph.input]
    for change, place in rng.sample(places, min(len(places), rng.randint(1, 2))):
        change(place, rng)
    if rng.random() < 0.1:
        model.opset_import[0].version = rng.randint(1, 18)
    if graph.node and rng.random() < 0.1:
        rng.choice(graph.node).attribute.append(onnx.helper.make_attribute("__debug_info_id", 1))


def write_models(folder):
    rng = random.Random(0)
    for index, (original, inputs) in enumerate(originals()):
        for variant in range(VARIANTS if original.ByteSize() < MAX_BYTES else 0):
            model = with_constants(original, inputs, rng)
            if variant:
                disturb(model, rng)
            (folder / f"{index}.{variant}").write_bytes(model.SerializeToString())


def write_arrays(folder):
    forms = itertools.product(["<f4", ">i8", "?", "V2"], [(), (0, 3), (2, 3, 2)], "CF", [1, 2])
    for index, (dtype, shape, order, version) in enumerate(forms):
        with open(folder / str(index), "wb") as file:
            np.lib.format.write_array(file, np.zeros(shape, dtype, order), (version, 0))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name, write in (("onnx", write_models), ("npy", write_arrays)):
        target = pathlib.Path(sys.argv[1], name)
        target.mkdir(parents=True, exist_ok=True)
        write(target)
