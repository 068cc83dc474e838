"""Writes the fuzzers' first inputs: `seeds.py FOLDER` fills FOLDER/onnx and FOLDER/npy.

The models are ONNX's own operator cases. A byte-level fuzzer seldom changes the length of a number
without breaking the file, so each also comes with awkward sizes, attributes and inputs put in.
"""

import itertools
import pathlib
import random
import sys
import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

AWKWARD = [0, 1, -1, 2, -2, 3, 13, 2**31 - 1, 2**31, -(2**31), 2**44, 2**62, 2**63 - 1, -(2**63)]
AWKWARD_FLOATS = [0.0, -1.0, 1e-30, 1e30, float("inf"), float("nan")]
VARIANTS = 12
MAX_BYTES = 4096


def with_constants(case, rng):
    """Integer and one-dimensional inputs often decide shapes; any other may be folded."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for value, data in zip(model.graph.input, case.data_sets[0][0], strict=False):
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
        model.opset_import[0].version = rng.randint(6, 18)
    if graph.node and rng.random() < 0.1:
        rng.choice(graph.node).attribute.append(onnx.helper.make_attribute("__debug_info_id", 1))


def write_models(folder):
    rng = random.Random(0)
    for case in collect_testcases(None):
        for variant in range(VARIANTS if case.model.ByteSize() < MAX_BYTES else 0):
            model = with_constants(case, rng)
            if variant:
                disturb(model, rng)
            (folder / f"{case.name}.{variant}").write_bytes(model.SerializeToString())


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
