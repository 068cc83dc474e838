"""Awkward names and paths stay text."""

import subprocess

import numpy as np
import onnx
import pytest

from harness import assert_close, random
from onnx_models import parse

NAMES = [
    "my net",
    'it\'s "so"',
    "*/ stop /*",
    "two\nlines\\",
    "重み é",
    "%s%n",
    "$(exit)`;`",
    "-x=1",
]


def tremula(*arguments):
    done = subprocess.run(["tremula", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def save_model(path, name):
    model = parse("g (float[N] x) => (float[N] y) { y = Mul(x, w) }")
    graph, (node,) = model.graph, model.graph.node
    graph.name = node.name = graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    graph.input[0].name, graph.output[0].name = f"{name} in", f"{name} out"
    node.input[:], node.output[:] = [f"{name} in", name], [f"{name} out"]
    graph.initializer.append(onnx.numpy_helper.from_array(np.float32([2, 2, 2]), name))
    (weight,) = graph.initializer
    path.with_suffix("").write_bytes(weight.raw_data)
    onnx.external_data_helper.set_external_data(weight, path.stem)
    weight.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize("name", NAMES)
def test_name_in_the_model_and_in_paths(tmp_path, monkeypatch, name):
    monkeypatch.setenv("TREMULA_DEVICE", "cpu")
    stem, x = name.replace("/", ""), random(3)
    folder = tmp_path / stem
    folder.mkdir()
    model, feed, result = (folder / f"{stem}.{kind}" for kind in ("onnx", "in.npy", "out.npy"))
    save_model(model, name)
    np.save(feed, x)
    tremula("run", model, "-i", f"{name} in={feed}", "-o", f"{name} out={result}")
    assert_close(np.load(result), 2 * x)
    summary = tremula("inspect", model, "--dim", f"{name}=3")
    assert name.replace("\n", "\\x0a") + " out: float32[3]" in summary
    source = tremula("inspect", model, "--dim", f"{name}=3", "--source")
    assert source
    assert name not in source
