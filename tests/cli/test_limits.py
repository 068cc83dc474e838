"""Small files that ask for too much are refused within a cap on memory and processor time."""

import resource
import subprocess

import numpy as np
import onnx
import pytest

from harness import assert_close
from onnx_models import parse

FUNCTION = '<domain: "local">'
DOUBLING = "".join(
    f"{FUNCTION} f{i} (x) => (y) {{ a = local.f{i + 1}(x) y = local.f{i + 1}(a) }}"
    for i in range(28)
)


def on_x(body, constants="int64 unused = {0}", functions=""):
    model = parse(f"g (float[1] x) => (float y) <{constants}> {{ {body} }} {functions}")
    return model.SerializeToString()


def expanded(*shape, then="Identity(e)"):
    sizes = ",".join(map(str, shape))
    return on_x(f"e = Expand(x, s) y = {then}", f"int64[{len(shape)}] s = {{{sizes}}}")


def capped_run(folder, *arguments, memory=2 << 30):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    command = ["tremula", "run", "m.onnx", "x.npy", "--threads", "1", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, preexec_fn=cap)


MODELS = {
    "rank": (expanded(*[1] * 13), "limit of 0 to 12"),
    "elements": (expanded(2**23, 2**22), "limit of 2^44 elements"),
    "elements that overflow": (expanded(2**32, 2**32), "limit of 2^44 elements"),
    "output bytes": (expanded(2**40), "cannot allocate"),
    "inner bytes": (expanded(2**40, then="TopK(e, s)"), "cannot allocate"),
    "constant bytes": (
        on_x("c = ConstantOfShape(s) t = TopK(c, s) y = Add(x, t)", "int64[1] s = {4294967296}"),
        "cannot allocate",
    ),
    "nesting": (
        on_x("y = local.f(x)", functions=f"{FUNCTION} f (x) => (y) {{ y = local.f(x) }}"),
        "limit of 32",
    ),
    "nodes": (
        on_x("y = local.f0(x)", functions=f"{DOUBLING} {FUNCTION} f28 (x) => (y) {{ y = Neg(x) }}"),
        "limit of 500000 nodes",
    ),
    "fields": (on_x("y = Neg(x)") + b"\x72\x00" * 2**22, "limit of 4194304 fields"),
}


@pytest.mark.parametrize("limit", MODELS)
def test_model_over_a_limit(tmp_path, limit):
    model, message = MODELS[limit]
    (tmp_path / "m.onnx").write_bytes(model)
    np.save(tmp_path / "x.npy", np.float32([1]))
    done = capped_run(tmp_path)
    assert done.returncode in (1, 3), done.stderr
    assert message in done.stderr


def test_array_that_claims_more_than_it_holds(tmp_path):
    (tmp_path / "m.onnx").write_bytes(on_x("y = Neg(x)"))
    with open(tmp_path / "x.npy", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2**40,)}
        np.lib.format.write_array_header_1_0(file, header)
    assert "x.npy: is truncated" in capped_run(tmp_path).stderr


def test_external_weights_past_4_gb_into_their_file(tmp_path):
    offset, last = 2**32 + 4096, np.float32([[1, 2, 3, 4]])
    model = parse("g (int64[1] x) => (float[1,4] y) { y = Gather(w, x) }")
    weight = model.graph.initializer.add(name="w", data_type=1, dims=[1, 4])
    weight.external_data.add(key="offset", value=str(offset))
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="w.bin")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with open(tmp_path / "w.bin", "wb") as sparse:
        sparse.seek(offset)
        sparse.write(last.tobytes())
    np.save(tmp_path / "x.npy", np.int64([0]))
    done = capped_run(tmp_path, "-o", "y.npy", memory=6 << 30)
    assert done.returncode == 0, done.stderr
    assert_close(np.load(tmp_path / "y.npy"), last)
