"""Running a function of tensors as a whole PopXL program."""

import numpy as np

import popxl
from popxl import ops


def store(t):
    stream = popxl.d2h_stream(t.shape, t.dtype)
    ops.host_store(stream, t)
    return stream


def compute(fn, *arrays, replicas=1, ordered=True, **options):
    """Streams the arrays to `fn`, and its results back. With replicas, they have a first axis."""
    ir = popxl.Ir(replicas)
    for name, value in options.items():
        setattr(ir._pb_ir.getSessionOptions(), name, value)
    arrays = [popxl.utils.to_numpy(x) for x in arrays]
    with ir.main_graph, popxl.in_sequence(ordered or "pass"):
        inputs = [
            popxl.h2d_stream(x.shape[replicas > 1 :], popxl.dtype.as_dtype(x)) for x in arrays
        ]
        results = fn(*map(ops.host_load, inputs))
        is_one = isinstance(results, popxl.Tensor)
        outputs = [store(y) for y in ([results] if is_one else results)]
    with popxl.Session(ir, "ipu_model") as session:
        values = session.run(dict(zip(inputs, arrays, strict=True)))
    return values[outputs[0]] if is_one else [values[stream] for stream in outputs]


def assert_same(actual, expected, rtol=1e-5, atol=1e-6):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, atol)
