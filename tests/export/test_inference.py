"""Exported models give what ONNX Runtime, NumPy or PyTorch gives."""

import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import popart
import poptorch
import popxl
import tremula
from export.libraries import Compiled, Failure, Library
from harness import assert_close, random
from onnx_models import parse, with_weight
from ops.table import cases_by_family, module_of
from popart_models import inference, options
from tremula._ir import Module


def attention():
    model = parse("""g (float[batch,length,32] x) => (float[batch,length,32] y)
        <int64[1] zero = {0}> {
        length = Shape<start=1, end=2>(x)  places = Slice(table, zero, length)
        placed = Add(x, places)  q = MatMul(placed, w)  k = Transpose<perm=[0,2,1]>(placed)
        scores = MatMul(q, k)  shares = Softmax(scores)  y = MatMul(shares, placed) }""")
    for name, array in {"table": random(200, 32), "w": random(32, 32) / 32}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def test_sizes_vary_within_the_guards(exported):
    library = exported(model := attention())
    judge = onnxruntime.InferenceSession(model.SerializeToString())
    with pytest.raises(Failure, match=r"batch = 2, length = 201.*200"):
        library.run(random(2, 201, 32), sizes=(2, 201))
    with pytest.raises(Failure, match="batch = -1"):
        library.run(random(1, 5, 32), sizes=(-1, 5))
    for sizes in (3, 50), (1, 200), (7, 1), (1, 1), (2, 2), (3, 50):
        x = random(*sizes, 32)
        assert_close(library.run(x, sizes=sizes)[0], judge.run(None, {"x": x})[0], atol=1e-5)


@pytest.mark.parametrize("family", ["index", "sequence"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_op_tables(family, exported):
    cases = cases_by_family()[family]
    expected = [(case, x) for case in cases for x in case.judge()]
    feeds = [x for case in cases for x in case.feeds]
    library = exported(Compiled(module_of(cases)))
    results = library.run(*feeds, dtypes=[x.dtype for _, x in expected])
    for actual, (case, x) in zip(results, expected, strict=True):
        assert_close(actual, x, case.rtol, case.atol)


def test_a_poptorch_model_on_each_instruction_set(exported, monkeypatch):
    nn = torch.nn
    layers = nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1)
    model = nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64 * 49, 5)).eval()
    wrapper, x = poptorch.inferenceModel(model), random(2, 3, 16, 16)
    wrapper(torch.from_numpy(x))
    with torch.no_grad():
        model[1].weight.mul_(2)
        expected = model(torch.from_numpy(x)).numpy()
    built = exported(wrapper).folder
    for isa in "portable", "avx2", "":
        monkeypatch.setenv("TREMULA_CPU_ISA", isa)
        assert_close(Library(built, threads=3).run(x)[0], expected, atol=1e-4)


@pytest.mark.parametrize("members", [2, 4, 8])
def test_groups_may_be_wider_than_the_vectors_that_run_them(members, exported, monkeypatch):
    model, x = torch.nn.Conv2d(40, 40, 3, groups=40 // members), random(2, 40, 9, 7)
    wrapper = poptorch.inferenceModel(model)
    wrapper(torch.from_numpy(x))
    expected = model(torch.from_numpy(x)).detach().numpy()
    built = exported(wrapper).folder
    for isa in "portable", "avx2", "":
        monkeypatch.setenv("TREMULA_CPU_ISA", isa)
        assert_close(Library(built).run(x)[0], expected, atol=1e-5)


def test_fourier_transforms_and_float64_products(exported, monkeypatch):
    x, y = random(21, 40, 2), random(35, 35, dtype=np.float64)
    module = Module()
    graph = module.main
    signals, matrix = (graph.add_input(each.shape, each.dtype) for each in (x, y))
    ops = graph.add_op("DFT", [signals], {}), graph.add_op("MatMul", [matrix, matrix], {})
    graph.set_outputs([op.outputs[0] for op in ops])
    built = exported(Compiled(module)).folder
    expected = np.fft.fft(x[..., 0] + 1j * x[..., 1]).astype(np.complex64)
    for isa in "portable", "avx2", "":
        monkeypatch.setenv("TREMULA_CPU_ISA", isa)
        spectra, square = Library(built, threads=3).run(x, y, dtypes=[x.dtype, y.dtype])
        assert_close(spectra, np.stack([expected.real, expected.imag], -1), atol=1e-5)
        assert_close(square, y @ y, rtol=1e-12, atol=1e-12)


def test_a_popxl_program_keeps_its_variables(exported):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        total = popxl.variable(np.ones(3, np.float32), name="total")
        total += popxl.ops.host_load(popxl.h2d_stream([3], popxl.float32, "x"))
        popxl.ops.host_store(popxl.d2h_stream([3], popxl.float32, "y"), total)
    with popxl.Session(ir, "ipu_model") as session:
        library = exported(session)
    for count in 1, 2:
        assert_close(library.run(random(3))[0], 1 + count * random(3))


def test_names_stay_text(exported):
    names = ['*/ #error "\\', "int", "a.b", "a_b", "%s%n??/\n${x}é"]
    builder = popart.Builder()
    inputs = [builder.addInputTensor("FLOAT", [2], name) for name in names]
    weight = builder.addInitializedInputTensor(np.float32([1, 2]), '"},\\\n/*')
    library = exported(
        inference(
            builder,
            [builder.aiOnnx.sum([*inputs, weight])],
            userOptions=options(constantWeights=False),
        )
    )
    assert_close(library.run(*np.ones((5, 2), np.float32))[0], np.float32([6, 7]))
    assert list(tremula.load_weights(library.folder / "model.safetensors")) == ['"},\\\n/*']


def test_a_bad_index_is_an_error_and_the_model_goes_on(exported):
    library = exported(parse("g (float[3] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }"))
    with pytest.raises(Failure, match="3 is out of range"):
        library.run(random(3), np.int64([3]))
    with pytest.raises(Failure, match="'x' is NULL"):
        library.call("run", None, None, None)
    assert_close(library.run(random(3), np.int64([2]))[0], random(3)[2:])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["-o", "."], "neither empty nor an earlier export"),
        (["-o", "new", "--name", "a-b"], "C identifier"),
        ([], "needs a folder"),
    ],
)
def test_the_command_refuses(words, cause, tmp_path):
    onnx.save(with_weight(random(3)), tmp_path / "m.onnx")
    command = ["tremula", "export", "m.onnx", *words]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and cause in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
