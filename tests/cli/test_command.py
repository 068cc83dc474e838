"""The tremula command, as a user runs it."""

import io
import os
import resource
import signal
import subprocess

import ml_dtypes
import numpy as np
import onnx
import pytest

from harness import assert_close, random
from onnx_models import parse
from tremula import __version__
from tremula._types import NAMES, dtype_of

TWO = """g (float[N,3] a, float[N,3] b) => (float[N,3] sum, float[N,3] "../d=1") {
    sum = Add(a, b)  "../d=1" = Div(a, b) }"""
A, B = random(2, 3), random(2, 3, seed=1)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TREMULA_DEVICE", "reference")
    onnx.save(parse(TWO), "two.onnx")
    np.save("a.npy", A)
    np.save("b.npy", B)


def tremula(line, status=0, **options):
    done = subprocess.run(["tremula", *line.split()], capture_output=True, timeout=60, **options)
    assert done.returncode == status, done.stderr
    return (done.stdout + done.stderr).decode()


def save_identity(array):
    code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype.newbyteorder("="))
    model = parse("g (float x) => (float y) { y = Identity(x) }")
    for value in (model.graph.input[0], model.graph.output[0]):
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(code, None))
    onnx.save(model, "same.onnx")


@pytest.mark.parametrize("inputs", ["a.npy b.npy", "b=b.npy -i a=a.npy", "b.npy a=a.npy"])
def test_inputs_by_order_or_by_name(inputs):
    tremula(f"run two.onnx {inputs} -o ../d=1=q.npy -o s.npy")
    assert_close(np.load("s.npy"), A + B)
    assert_close(np.load("q.npy"), A / B)


def test_output_names_stay_inside_the_folder(device):
    tremula(f"run two.onnx a.npy b.npy --output-dir out --device {device} --threads 1")
    assert sorted(os.listdir("out")) == ["_._d=1.npy", "sum.npy"]
    assert_close(np.load("out/_._d=1.npy"), A / B)


@pytest.mark.parametrize("dtype", [dtype_of(code) for code in NAMES], ids=str)
@pytest.mark.parametrize("shape", [(), (2, 0), (2, 3)])
def test_every_type_passes_through(dtype, shape):
    x = np.asarray(random(*shape, low=0, high=9)).astype(dtype)
    save_identity(x)
    np.save("x.npy", x)
    tremula("run same.onnx x.npy -o y.npy")
    y = np.load("y.npy")
    assert_close(y.view(dtype) if y.dtype.kind == "V" else y, x)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_values_are_printed(dtype):
    x = np.array([-1.5, 0.25, np.inf, 0, 1, 2, 3, 4, 5]).astype(dtype)
    save_identity(x)
    np.save("x.npy", x)
    assert tremula("run same.onnx x.npy") == f"y: {x.dtype}[9] -1.5 0.25 inf 0 1 2 3 4 ...\n"


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("dtype, order", [("<f4", "F"), (">f4", "C"), (">i8", "F")])
def test_any_layout_and_version_through_a_pipe(version, dtype, order):
    x, file = np.asarray(np.arange(24).reshape(2, 3, 4), dtype, order), io.BytesIO()
    save_identity(x)
    np.lib.format.write_array(file, x, version)
    tremula("run same.onnx /dev/stdin -o y.npy", input=file.getvalue())
    assert np.load("y.npy").tolist() == x.tolist()


@pytest.mark.parametrize(
    "array, message",
    [
        (A.astype(float), "input 'a': must be float32[N,3], but is given float64[2,3]"),
        (A.T, "but is given float32[3,2]"),
        (A.astype(complex), "x.npy: holds something other than real numbers"),
        (np.array([None]), "x.npy: holds something other than real numbers"),
        (np.zeros(2, "f4,f4"), "x.npy: holds something other than real numbers"),
        (A.astype(ml_dtypes.bfloat16), "x.npy: holds raw bytes, but input 'a' is float32"),
        (A.astype(ml_dtypes.float8_e5m2), "but is given float8_e5m2"),
        (np.zeros((1,) * 13), "x.npy: has too many axes"),
    ],
)
def test_wrong_array(array, message):
    np.save("x.npy", array)
    assert message in tremula("run two.onnx x.npy b.npy", 1)


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data[:20], "is truncated"),
        (lambda data: b"", "is not a .npy file"),
        (lambda data: b"PK" + data, "is a .npz archive"),
        (lambda data: data.replace(b"shape", b"sh4pe"), "has a header"),
        (
            lambda data: data.replace(b"(2, 3), }" + b" " * 20, b"(" + b"9" * 24 + b",), }"),
            "is over",
        ),
    ],
)
def test_damaged_array(tmp_path, damage, message):
    (tmp_path / "x.npy").write_bytes(damage((tmp_path / "a.npy").read_bytes()))
    assert f"x.npy: {message}" in tremula("run two.onnx x.npy b.npy", 1)


@pytest.mark.parametrize(
    "line, status, message",
    [
        ("--version", 0, f"tremula {__version__}"),
        ("--help", 0, "inspect"),
        ("bench --help", 0, "--seconds"),
        ("", 2, "--help"),
        ("fly", 2, "no command 'fly'"),
        ("run", 2, "needs a model"),
        ("run two.onnx --runs 3", 2, "no option --runs"),
        ("run two.onnx -o", 2, "-o needs a value"),
        ("run two.onnx a.npy", 2, "input 'b' needs a .npy file that holds float32[2,3]"),
        ("run two.onnx a.npy b.npy a.npy", 2, "one file too many"),
        ("run two.onnx c=a.npy", 2, "its inputs are: 'a', 'b'"),
        ("run two.onnx a.npy b.npy -o z=z.npy", 2, "names no output"),
        ("run two.onnx a.npy b.npy -o absent/s.npy", 1, "absent/s.npy: cannot be written"),
        ("run two.onnx a.npy b.npy --device abacus", 3, "abacus"),
        ("run two.onnx a.npy absent.npy", 1, "absent.npy: cannot be read"),
        ("run absent.onnx", 1, "absent.onnx: cannot be read"),
        ("run a.npy", 1, "a.npy: this is not an ONNX model"),
        ("bench two.onnx", 2, "input 'a' is float32[N,3]: give its sizes"),
        ("bench two.onnx --dim M=2", 1, "no input has a dimension named 'M'"),
        ("bench two.onnx --dim N=two", 2, "whole number"),
        ("bench two.onnx a.npy --dim N=4", 2, "'N=4' and 'a.npy' give input 'a' different shapes"),
        ("bench two.onnx a.npy --shape a=4,3", 2, "'a=4,3' and 'a.npy' give input 'a' different"),
        ("inspect two.onnx a.npy --shape a=2,3 --dim N=2", 0, "sum: float32[2,3]"),
        ("bench two.onnx --shape c=4,3", 2, "its inputs are: 'a', 'b'"),
        ("bench two.onnx --dim N=4 --runs 5", 0, "runs       5,"),
        ("bench two.onnx --shape a=4x3 --seconds 0.01", 0, "median"),
        ("inspect two.onnx", 0, "a: float32[N,3]"),
        ("inspect two.onnx --shape a=4,3", 0, "sum: float32[4,3]"),
        ("inspect two.onnx a.npy --graph", 0, "Div"),
        ("inspect two.onnx a.npy --passes", 0, "== simplify =="),
    ],
)
def test_command_line(line, status, message):
    assert message in tremula(line, status)


def test_unsupported_ops_are_listed_as_plain_text():
    model = parse("g (float[2] x) => (float y) { a = Relu(x) b = StringSplit(a) y = local.F(b) }")
    model.graph.node[2].op_type = "F\x1b[2J"
    onnx.save(model, "odd.onnx")
    for command in ("inspect", "bench"):
        text = tremula(f"{command} odd.onnx", 3)
        assert "StringSplit" in text
        assert "local.F\\x1b[2J" in text


KEPT = """g (float[N] x, float[M] w) => (float[K] y, seq(float[?]) parts) <float none = {0}> {
    s = Add(x, w)  positive = Greater(s, none)  y = Compress(s, positive)
    parts = SequenceConstruct(x, y) }"""


def test_outputs_whose_sizes_depend_on_data():
    onnx.save(parse(KEPT), "kept.onnx")
    np.save("x.npy", x := random(9))
    assert "parts[1]: float32[" in tremula("run kept.onnx x.npy x.npy")
    tremula("run kept.onnx x.npy x.npy -o y.npy -o parts.npy")
    assert_close(np.load("y.npy"), 2 * x[x > 0])
    with open("parts.npy", "rb") as file:
        assert_close(np.load(file), x)
        assert_close(np.load(file), 2 * x[x > 0])
    assert "median" in tremula("bench kept.onnx x.npy x.npy --runs 2")


def test_inspect_shows_symbols_guards_and_stops():
    onnx.save(parse(KEPT), "kept.onnx")
    text = tremula("inspect kept.onnx")
    assert "symbol N" in text
    assert "guard M == N, for Add" in text
    assert "a run stops at Compress" in text
    assert "give --dim or --shape" in tremula("inspect kept.onnx --dim N=3")


def test_floating_point_check_names_the_op():
    np.save("zero.npy", B * 0)
    assert "Div" in tremula("run two.onnx a.npy zero.npy --check-floating-point", 1)


def test_each_list_of_disabled_passes_counts():
    line = "inspect two.onnx a.npy --passes --device cpu"
    passes = ["== hoist ==", "== chain =="]
    assert all(name in tremula(line) for name in passes)
    text = tremula(f"{line} --disable-passes hoist --disable-passes chain")
    assert not any(name in text for name in passes)


def test_an_output_is_saved_through_a_link():
    os.symlink("a.npy", "link.npy")
    tremula("run two.onnx a.npy b.npy -o link.npy")
    assert os.path.islink("link.npy")
    assert_close(np.load("a.npy"), A + B)


@pytest.mark.parametrize("path", ["a.npy", "link.npy"])
def test_failed_write_keeps_the_earlier_file(path):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    os.symlink("a.npy", "link.npy")
    before = sorted(os.listdir())
    assert "cannot be written" in tremula(
        f"run two.onnx a.npy b.npy -o {path}", 1, preexec_fn=limit_files
    )
    assert_close(np.load("a.npy"), A)
    assert sorted(os.listdir()) == before
