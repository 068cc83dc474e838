"""Stored tensors, external data, and files that are wrong."""

import gc
import os

import numpy as np
import onnx
import pytest

from harness import assert_close, random
from harness import run as run_module
from onnx_models import parse, run, with_weight
from tremula import Code, Error
from tremula._onnx import Model
from tremula._types import NAMES, dtype_of

W, X = random(40, 50), random(40, 50, seed=1)


def constant_model(tensor):
    model = parse("g () => (float w) { }")
    model.graph.initializer.append(tensor)
    return model


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("code", NAMES, ids=NAMES.get)
def test_every_type_in_both_encodings(code, raw):
    dtype = dtype_of(code)
    if dtype.kind in "iu":
        values = np.array([np.iinfo(dtype).min, 1, np.iinfo(dtype).max], dtype)
    else:
        values = np.array([-1.5, 0, 3]).astype(dtype)
    stored = onnx.numpy_helper.from_array(values).raw_data if raw else values
    tensor = onnx.helper.make_tensor("w", code, [3], stored, raw)
    assert_close(run(constant_model(tensor))[0], values)


@pytest.mark.parametrize("name_length", range(1, 5))
def test_weights_at_any_alignment_outlive_the_model(device, tmp_path, name_length):
    path = tmp_path / "a 'model' é.onnx"
    onnx.save(with_weight(W, "w" * name_length), path)
    module = Model(path).to_module()
    path.unlink()
    gc.collect()
    assert_close(run_module(module, X)[0], X + W)


def save_external(folder, location="weights.bin", **entries):
    """Writes the model, and gives its path and the bytes for its external file."""
    model = with_weight(W)
    weight = model.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_as_onnx_saves_it(tmp_path):
    onnx.save(with_weight(W), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    assert_close(run(tmp_path / "m.onnx", X)[0], X + W)
    data = (tmp_path / "m.onnx").read_bytes()
    assert_close(run_module(Model(data, tmp_path).to_module(), X)[0], X + W)
    with pytest.raises(Error, match=r"'w'.*'m.data'.*no folder"):
        Model(data).to_module()


def test_external_data_at_an_offset_in_a_subfolder(tmp_path):
    path = save_external(tmp_path, "sub/w.bin", offset=3)
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/w.bin").write_bytes(b"pad" + W.tobytes() + b"more")
    assert_close(run(path, X)[0], X + W)


def test_links_of_a_download_cache_load(tmp_path):
    save_external(tmp_path / "blobs").rename(tmp_path / "blobs/1f")
    (tmp_path / "blobs/2e").write_bytes(W.tobytes())
    snapshot = tmp_path / "snapshots/abc"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../blobs/1f")
    (snapshot / "weights.bin").symlink_to("../../blobs/2e")
    assert_close(run(snapshot / "model.onnx", X)[0], X + W)


@pytest.mark.parametrize("location", ["../m2/w", "{outside}/w", "link", "folder/w"])
def test_external_data_cannot_leave_the_folder(tmp_path, location):
    outside = tmp_path / "m2"
    outside.mkdir()
    (outside / "w").write_bytes(W.tobytes())
    path = save_external(tmp_path / "m", location.format(outside=outside))
    (tmp_path / "m/link").symlink_to(outside / "w")
    (tmp_path / "m/folder").symlink_to(outside)
    with pytest.raises(Error, match="outside the model's folder"):
        Model(path).to_module()


@pytest.mark.parametrize(
    "entries, message",
    [
        ({"location": "absent"}, "'absent'.*No such file"),
        ({"location": "pipe"}, "not a regular file"),
        ({"offset": 1}, "truncated"),
        ({"offset": 2**63 - 1, "length": 2**63 - 1}, "truncated"),
        ({"offset": -1}, "not a size"),
        ({"length": 4}, "needs 8000 bytes"),
    ],
)
def test_bad_external_data(tmp_path, entries, message):
    (tmp_path / "weights.bin").write_bytes(W.tobytes())
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(Error, match=f"model.onnx: initializer 'w'.*{message}"):
        Model(save_external(tmp_path, **entries)).to_module()


@pytest.mark.parametrize(
    "contents, message",
    [
        (None, "No such file"),
        (b"", "not an ONNX model"),
        (b"<!DOCTYPE html><html>", "not an ONNX model"),
        (b"version https://git-lfs.example/spec/v1\noid sha256:00", "Git LFS"),
    ],
)
def test_file_that_is_no_model(tmp_path, contents, message):
    if contents is not None:
        (tmp_path / "m.onnx").write_bytes(contents)
    with pytest.raises(Error, match=f"m.onnx: .*{message}"):
        Model(tmp_path / "m.onnx")


def test_every_truncation_is_refused():
    data = with_weight(random(3)).SerializeToString()
    for length in range(len(data)):
        with pytest.raises(Error, match="truncated"):
            Model(data[:length]).to_module()


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"dims": [3], "float_data": [1, 2]}, "needs 12 bytes of data, but has 8"),
        ({"dims": [1 << 40]}, "but has 0"),
        ({"dims": [1 << 40, 1 << 40]}, "over the limit"),
        ({"dims": [-1]}, "negative"),
        ({"dims": [1] * 13}, "rank is over the limit"),
        ({"data_type": onnx.TensorProto.STRING}, "string is not supported"),
        ({"data_type": 999}, "999 is not supported"),
    ],
)
def test_bad_tensor(fields, message):
    tensor = onnx.TensorProto(**{"name": "w", "data_type": onnx.TensorProto.FLOAT, **fields})
    with pytest.raises(Error, match=message):
        run(constant_model(tensor))


def test_deep_nesting_is_refused():
    def field(number, payload):
        return (
            bytes([number << 3 | 2, *(len(payload) >> s & 127 | 128 for s in (0, 7, 14)), 0])
            + payload
        )

    graph = b""
    for _ in range(5000):
        graph = field(1, field(4, b"If") + field(5, field(6, graph)))
    with pytest.raises(Error, match="deeper than the limit"):
        Model(field(7, graph))


def test_all_unsupported_ops_are_listed_at_once():
    model = parse("""g (float[2] x, bool c) => (float y) {
        a = NonZero(x)  b = NonZero(x)  s = SequenceEmpty()  k = local.Fancy(x)
        y = If(c) <then_branch = t () => (float p) { p = StringSplit(x) },
                   else_branch = f () => (float q) { q = Frobnicate(x) }> }""")
    with pytest.raises(Error) as caught:
        Model(model.SerializeToString()).to_module()
    assert caught.value.code == Code.UNSUPPORTED
    for part in ["NonZero (2 nodes)", "SequenceEmpty", "local.Fancy", "StringSplit", "Frobnicate"]:
        assert part in str(caught.value)


@pytest.mark.parametrize(
    "text, message",
    [
        ("g (float x) => (float y) { y = Add(x, z) }", "Add 'y': 'z' is no input"),
        ("g (float x) => (float z) { y = Relu(x) }", "'z' is no input"),
        ("g (float x) => (float y) { y = Relu(x) y = Exp(x) }", "'y' is defined twice"),
        ("g (float[N,2] x) => (float y) { y = Relu(x) }", r"input 'x': dimension 0 \('N'\)"),
        ("g (seq(float) x) => (float y) { y = Identity(x) }", "input 'x': is a sequence"),
        ("g (string x) => (string y) { y = Identity(x) }", "input 'x'.*string"),
        (
            "g (float[2] x, int64[1] s) => (float y) { y = Reshape(x, s) }",
            "Reshape.*depends on data",
        ),
        ("g (float[2] x, float[3] z) => (float y) { y = Add(x, z) }", r"Add 'y'.*\[2\].*\[3\]"),
    ],
)
def test_bad_graph(text, message):
    with pytest.raises(Error, match=message):
        Model(parse(text).SerializeToString()).to_module()
