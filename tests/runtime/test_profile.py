"""The profile's two files."""

import json
import re
import subprocess

import numpy as np
import onnx
import pytest

from harness import assert_close, random, step
from onnx_models import parse
from training.driver import op
from tremula import Error
from tremula._ir import Module, Origin
from tremula._session import Session

AWKWARD = '</script><b a="\\">*/\né名'


def layer(**options):
    module = Module()
    graph = module.main
    operands = [graph.add_input((64, 32), np.float32), graph.add_constant(random(32, 48))]
    (y,) = graph.add_op("MatMul", operands, origin=Origin(AWKWARD, "model.py", 12)).outputs
    graph.set_outputs([op("Relu", y)])
    return Session(module, **options)


def read_report(folder):
    (path,) = folder.glob("*.html")
    page = path.read_text()
    assert page.count("</script>") == 1
    assert not re.search("https?:|src=", page)
    return json.JSONDecoder().raw_decode(page.partition("const data = ")[2])[0]


def test_kernels_are_traced_to_ops_and_lines(tmp_path, monkeypatch):
    monkeypatch.setenv("TREMULA_PROFILE", str(tmp_path / "new"))
    monkeypatch.setenv("TREMULA_DEVICE", "cpu")
    session = layer()
    for _ in range(6 + 2):  # Two are rehearsals.
        step(session, random(64, 32))
    assert read_report(tmp_path / "new")["runs"] == 3
    del session
    report = read_report(tmp_path / "new")
    (kernel,) = (k for k in report["kernels"] if k["flops"] and not k["prepares"])
    assert (report["runs"], kernel["calls"]) == (5, 5)
    assert [each["type"] for each in kernel["ops"]] == ["MatMul", "Relu"]
    assert [kernel["ops"][0][key] for key in ("name", "file", "line")] == [AWKWARD, "model.py", 12]
    assert kernel["flops"] == pytest.approx(2 * 64 * 32 * 48, rel=0.05)
    assert 64 * 48 * 4 in [buffer["bytes"] for buffer in report["buffers"]]


def test_rehearsals_give_right_results_and_a_prediction(tmp_path, monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", "cpu")
    monkeypatch.setenv("TREMULA_CHECK_MEMORY", "1")
    module = Module()
    x = module.main.add_input((512, 512), np.float32)
    module.main.set_outputs([op("MatMul", x, x)])
    session = Session(module, profile_dir=tmp_path)
    given = random(512, 512)
    for _ in range(32 + 6):  # Six are rehearsals.
        assert_close(step(session, given)[0], given @ given, atol=1e-3)
    report = read_report(tmp_path)
    assert report["runs"] == 31  # The first is left out.
    assert report["rehearsed"] == [16, 64]
    (product,) = (k for k in report["kernels"] if k["flops"])
    assert all(0 < p != s for p, s in zip(product["predicted"], product["serial"], strict=True))


def test_the_trace_has_an_event_for_each_launch(tmp_path, device):
    session = layer(profile_dir=tmp_path)
    for _ in range(2):
        step(session, random(64, 32))
    (path,) = tmp_path.glob("*.trace.json")
    events = json.loads(path.read_bytes())["traceEvents"]
    assert sum(e["name"] == f"MatMul '{AWKWARD}' at model.py:12" for e in events) >= 2
    assert [e["ts"] for e in events] == sorted(e["ts"] for e in events)


def test_a_folder_that_cannot_be_made_is_named():
    with pytest.raises(Error, match="cannot save a profile in '/dev/null/x'"):
        layer(profile_dir="/dev/null/x")


def test_the_command(tmp_path):
    model = tmp_path / "m.onnx"
    onnx.save(parse("g (float[N,3] a) => (float[N,3] y) { y = Exp(a) }"), model)
    words = ["tremula", "profile", model, "--dim", "N=4", "--runs", "2", "--output-dir", tmp_path]
    printed = subprocess.run(words, check=True, capture_output=True, text=True).stdout
    assert all(str(path) in printed for path in tmp_path.glob("tremula-*"))
    assert read_report(tmp_path)["runs"] == 2
