"""Run as a script, this writes the table in docs/options.md."""

import dataclasses
import enum
from pathlib import Path

import pytest

import popart
from popart import _options
from popart_models import floats, inference, replicated, run, scaled

PAGE = Path(__file__).parents[2] / "docs/options.md"
HEADER = "| Option | Default | Class | Notes |\n| --- | --- | --- | --- |\n"


def table():
    defaults, rows = popart.SessionOptions(), []
    names = {field.name for field in dataclasses.fields(defaults)} | set(_options.REFUSED)
    for name in sorted((x for x in names if not x.startswith("_")), key=str.lower):
        value = getattr(defaults, name, None)
        shown = value.name if isinstance(value, enum.Enum) else repr(value)
        default = f"`{shown}`" if isinstance(value, enum.Enum | int | float | str) else ""
        kind = "Implemented" if name in _options.IMPLEMENTED else "No effect"
        note = {**_options.IMPLEMENTED, **_options.REFUSED}.get(name, "")
        kind = "Refused" if name in _options.REFUSED else kind
        rows.append(f"| `{name}` | {default} | {kind} | {note} |\n")
    return HEADER + "".join(rows)


def test_the_table_in_the_docs_is_current():
    assert PAGE.read_text().endswith(table()), f"run python {__file__}"
    assert all(hasattr(popart.SessionOptions(), name) for name in _options.IMPLEMENTED)


def test_unknown_names_and_wrong_types_are_refused_when_set():
    options = popart.SessionOptions()
    with pytest.raises(AttributeError, match="enableMagic"):
        options.enableMagic = True
    with pytest.raises(TypeError, match="accumulationFactor"):
        options.accumulationFactor = "4"
    with pytest.raises(TypeError, match="autoRecomputation"):
        options.autoRecomputation = popart.VirtualGraphMode.Auto


def test_numbers_become_enumerators_and_old_names_work():
    options = popart.SessionOptions()
    _options.set_path(options, "accumulateOuterFragmentSettings.schedule", 3)
    options.defaultPrefetchBufferingDepth = 2
    assert options.accumulateOuterFragmentSettings.schedule.name == "OverlapMemoryOptimized"
    assert options.defaultBufferingDepth == 2


@pytest.mark.parametrize(
    "name, value",
    [("customCodelets", ["op.gp"]), ("replicatedGraphCount", 0), ("partialsTypeMatMuls", "int")],
)
def test_a_session_refuses_by_name(name, value):
    model, device = popart.Builder().getModelProto(), popart.DeviceManager().createCpuDevice()
    options = popart.SessionOptions(**{name: value})
    with pytest.raises(popart.popart_exception, match=name):
        popart.InferenceSession(model, popart.DataFlow(1, []), device, userOptions=options)


def test_kernels_and_the_profile_go_where_the_options_say(tmp_path, monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", "cpu")
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", '{"autoReport.all": "true"}')
    options = popart.SessionOptions(enableEngineCaching=True, cachePath=str(tmp_path / "cache"))
    options.engineOptions["autoReport.directory"] = str(tmp_path / "profile")
    builder, y, _ = scaled(floats(3))
    run(inference(builder, [y], userOptions=options), x=floats(3))
    assert list(tmp_path.glob("cache/**/*.so")) and list(tmp_path.glob("profile/*.html"))


def test_replicas_in_other_processes_need_a_launcher():
    options = replicated(2, enableDistributedReplicatedGraphs=True, globalReplicationFactor=4)
    with pytest.raises(popart.popart_exception, match="mpirun -n 2"):
        inference(scaled(floats(3))[0], [], userOptions=options)


def test_the_cycle_count_is_the_length_of_the_last_run(monkeypatch):
    builder, y, _ = scaled(floats(3))
    options = popart.SessionOptions(instrumentWithHardwareCycleCounter=True)
    session = inference(builder, [y], userOptions=options)
    with pytest.raises(popart.popart_exception, match="a run"):
        session.getCycleCount()
    monkeypatch.setattr("time.perf_counter_ns", iter([100, 350]).__next__)
    run(session, x=floats(3))
    assert session.getCycleCount() == 250


def test_in_place_decides_whether_results_reuse_their_operands():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [32, 1])
    y = builder.aiOnnx.matmul([x, builder.aiOnnx.transpose([x])])
    y = builder.aiOnnx.matmul([builder.aiOnnx.sin([y]), x])

    def working_bytes(names):
        device, flow = popart.DeviceManager().createCpuDevice(), popart.DataFlow(1, [y])
        model, patterns = builder.getModelProto(), popart.Patterns(names)
        session = popart.InferenceSession(model, flow, device, patterns=patterns)
        session.prepareDevice()
        return int(session.getSummaryReport().split()[-1])

    assert working_bytes(["InPlace"]) < working_bytes([])
    with pytest.raises(popart.popart_exception, match="InPlaice"):
        popart.Patterns(["InPlaice"])


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(HEADER)[0] + table())
