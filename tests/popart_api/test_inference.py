import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import popart
from popart_models import floats, inference, options, replicated, run, scaled

W = floats(2, 3)


@pytest.mark.parametrize(
    "kind, expected",
    [
        (("All",), lambda y: y),
        (("Final",), lambda y: y[-1, -1]),
        (("Sum",), lambda y: y.sum((0, 1))),
        (("EveryN", 2), lambda y: y.reshape(12, 2, 2, 3)[1::2].reshape(2, 3, 2, 2, 3)),
    ],
)
def test_anchor_types_over_steps_micro_batches_and_replicas(kind, expected):
    builder, y, _ = scaled(W)
    settings = replicated(2, enableGradientAccumulation=True, accumulationFactor=3)
    session = inference(builder, {y: popart.AnchorReturnType(*kind)}, 4, userOptions=settings)
    x = floats(4, 3, 2, 2, 3, seed=1)
    for _ in range(2):
        assert_allclose(run(session, x=x)[y], expected(x * W), atol=1e-5, strict=True)


def test_a_period_must_divide_the_step():
    with pytest.raises(popart.popart_exception, match="period 2"):
        popart.DataFlow(3, {"y": popart.AnchorReturnType("EveryN", 2)})


def test_refilled_arrays_are_read_again_by_each_session(device):
    builder, y, _ = scaled(W)
    first, second = inference(builder, [y]), inference(scaled(2 * W)[0], [y])
    x, anchors = np.empty_like(W), first.initAnchorArrays()
    stepio = popart.PyStepIO({"x": x}, anchors)
    for value, session, w in [(1, first, W), (2, first, W), (3, second, 2 * W), (4, first, W)]:
        x[...] = value
        session.run(stepio)
        assert_array_equal(anchors[y], value * w)


def test_int64_is_narrowed_at_each_run_with_one_warning():
    builder = popart.Builder()
    y = builder.aiOnnx.neg([builder.addInputTensor("INT32", [2], "x")])
    session, x = inference(builder, [y]), np.int64([1, 2])
    stepio = popart.PyStepIO({"x": x}, anchors := session.initAnchorArrays())
    with pytest.warns(UserWarning, match="narrowed") as caught:
        session.run(stepio)
        x += 10
        session.run(stepio)
    assert [warning.filename for warning in caught] == [__file__]
    assert_array_equal(anchors[y], [-11, -12])


@pytest.mark.parametrize(
    "inputs, text",
    [
        ({}, r"input 'x' \(float32, shape \[2, 3\]\) has no array"),
        ({"x": np.zeros((2, 3))}, "input 'x' is float32, but its array is float64"),
        ({"x": floats(4, 3)}, r"input 'x' needs shape \[2, 3\], not \[4, 3\]"),
        ({"x": floats(3, 2)}, r"input 'x' needs shape \[2, 3\], not \[3, 2\]"),
        ({"x": floats(3, 2).T}, "'x' is not contiguous"),
    ],
)
def test_a_wrong_feed_is_named(inputs, text):
    builder, y, _ = scaled(W)
    with pytest.raises(popart.popart_exception, match=text):
        run(inference(builder, [y]), **inputs)


@pytest.mark.parametrize(
    "x", [W.ravel(), W.astype(">f4"), np.frombuffer(b"." + W.tobytes(), np.float32, offset=1)]
)
def test_flat_big_endian_and_read_only_unaligned_feeds(x, device):
    builder, y, _ = scaled(W)
    assert_array_equal(run(inference(builder, [y]), x=x)[y], W * W)


@pytest.mark.parametrize(
    "w", [np.asfortranarray(W), W.astype(">f4"), W.repeat(2, 1)[:, ::2], W[::-1].copy()[::-1]]
)
def test_the_builder_takes_arrays_of_any_layout(w):
    builder, y, _ = scaled(w)
    y = builder.aiOnnx.add([y, builder.aiOnnx.constant(w)])
    assert_allclose(run(inference(builder, [y]), x=W)[y], W * W + W, rtol=1e-6)


def test_a_read_only_anchor_is_refused():
    with pytest.raises(popart.popart_exception, match="'y' cannot be written"):
        popart.PyStepIO({}, {"y": np.frombuffer(bytes(4), np.float32)})


def test_an_input_that_no_anchor_needs_can_be_left_out():
    builder, y, _ = scaled(W)
    builder.aiOnnx.add([y, builder.addInputTensor(popart.TensorInfo(W), "label")])
    assert_array_equal(run(inference(builder, [y]), x=W)[y], W * W)


def test_without_size_checks_runs_go_round_a_longer_array():
    builder, y, _ = scaled(W)
    session, x = inference(builder, [y]), floats(2, 2, 3)
    stepio = popart.PyStepIO({"x": x}, anchors := session.initAnchorArrays())
    stepio.enableRuntimeAsserts(False)
    for index in (0, 1, 0):
        session.run(stepio)
        assert_array_equal(anchors[y], x[index] * W)


def test_callbacks_meet_the_replicas_in_turn():
    builder, y, _ = scaled(W)
    session = inference(builder, [y], steps=3, userOptions=replicated(2))
    x, out, done = floats(6, 2, 3), np.zeros((6, 2, 3), np.float32), []
    inputs, outputs = iter(x), iter(out)
    session.run(
        popart.PyStepIOCallback(
            lambda name, prefetch: next(inputs), done.append, lambda _: next(outputs), done.append
        )
    )
    assert_array_equal(out, x * W)
    assert sorted(done) == [y] * 6 + ["x"] * 6


def test_an_exception_in_a_callback_reaches_the_caller():
    builder, y, _ = scaled(W)
    session = inference(builder, [y])
    with pytest.raises(ZeroDivisionError):
        session.run(popart.PyStepIOCallback(lambda name, prefetch: 1 / 0, print, print, print))
    assert_array_equal(run(session, x=W)[y], W * W)


def test_a_broadcast_input_has_no_replica_axis():
    builder = popart.Builder()
    shared = popart.InputSettings(popart.ReplicatedStreamMode.Broadcast)
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", [3]), shared, "x")
    y = builder.aiGraphcore.replicatedallreduce([x])
    result = run(inference(builder, [y], steps=2, userOptions=replicated(4)), x=W)[y]
    assert_allclose(result, np.stack([4 * W] * 4, axis=1), rtol=1e-6, strict=True)


def test_weights_are_constants_unless_the_options_say_otherwise():
    builder, y, _ = scaled(W)
    new = popart.PyWeightsIO({"w": (3 * W).astype(">f4")})
    with pytest.raises(popart.popart_exception, match="'w' is compiled in"):
        inference(builder, [y]).writeWeights(new)
    session = inference(builder, [y], userOptions=options(constantWeights=False))
    session.writeWeights(new)
    assert_array_equal(run(session, x=W)[y], W * (3 * W))
    session.weightsFromHost()
    assert_array_equal(run(session, x=W)[y], W * (3 * W))


def test_integer_weights_vary_unless_one_decides_a_shape():
    builder, new = popart.Builder(), popart.PyWeightsIO({"w": np.int32([5, 6])})
    y = builder.aiOnnx.neg([builder.addInitializedInputTensor(np.int32([1, 2]), "w")])
    sessions = [inference(builder, [y], userOptions=options(constantWeights=False))]
    builder.aiOnnx.reshape([y, builder.addInitializedInputTensor(np.int64([2, 1]))])
    with pytest.raises(popart.popart_exception, match="updatableNamedBuffers"):
        inference(builder, [y], userOptions=options(constantWeights=False)).writeWeights(new)
    sessions += [inference(builder, [y], userOptions=options(updatableNamedBuffers=["w"]))]
    for session in sessions:
        session.writeWeights(new)
        session.weightsFromHost()
        assert_array_equal(run(session)[y], [-5, -6])


@pytest.mark.parametrize("in_call", [False, True])
def test_a_weight_that_the_model_writes_keeps_its_value(in_call):
    builder, y, _ = scaled(W)
    if in_call:
        body = builder.createSubgraphBuilder()
        body.addOutputTensor(body.aiGraphcore.copyvarupdate([body.addUntypedInputTensor(), y]))
        builder.aiGraphcore.call(["w"], 1, body)
    else:
        builder.aiGraphcore.copyvarupdate(["w", y])
    session = inference(builder, [y])
    for factor in (2, 4):
        assert_array_equal(run(session, x=np.full_like(W, 2))[y], factor * W)


def test_an_int64_input_takes_the_int32_data_that_an_ipu_would():
    builder = popart.Builder()
    y = builder.aiOnnx.neg([builder.addInputTensor("INT64", [2], "x")])
    assert_array_equal(run(inference(builder, [y]), x=np.int32([1, -2]))[y], [-1, 2])


def test_a_device_on_demand_attaches_when_the_engine_loads():
    manager, model = popart.DeviceManager(), scaled(W)[0].getModelProto()
    (listed,) = manager.enumerateDevices(numIpus=4)
    on_demand = popart.DeviceConnectionType.OnDemand
    device = manager.acquireDeviceById(listed.id, connectionType=on_demand)
    session = popart.InferenceSession(model, popart.DataFlow(1, []), device)
    for load in (False, True):
        session.prepareDevice(load)
        assert (device.numIpus, device.isAttached) == (4, load)


def test_floating_point_checks_raise_poplars_error_with_the_line():
    builder = popart.Builder()
    y = builder.aiOnnx.log([builder.addInputTensor("FLOAT", [2], "x")])
    session = inference(builder, [y], userOptions=options(enableFloatingPointChecks=True))
    with pytest.raises(popart.poplar_runtime_error, match=r"Log.*test_inference\.py"):
        run(session, x=np.float32([1, -1]))


def test_synthetic_data_leaves_the_users_arrays_alone():
    builder, y, _ = scaled(W)
    settings = options(syntheticDataMode=popart.SyntheticDataMode.RandomNormal)
    out = np.full_like(W, 7)
    inference(builder, [y], userOptions=settings).run(popart.PyStepIO({}, {y: out}))
    assert_array_equal(out, 7)


def test_bad_models_and_anchors_are_named(tmp_path):
    builder, y, _ = scaled(W)
    (tmp_path / "cut.onnx").write_bytes(builder.getModelProto()[:-40])
    for name in ("cut.onnx", "missing.onnx"):
        with pytest.raises(popart.popart_exception, match=name):
            inference(tmp_path / name, [y])
    with pytest.raises(popart.popart_exception, match="anchor 'z' is not a tensor"):
        inference(builder, ["z"])


def test_running_needs_a_prepared_device():
    builder, y, _ = scaled(W)
    with pytest.raises(popart.popart_runtime_error, match="prepareDevice"):
        run(inference(builder, [y], userOptions=options(compileEngine=False)), x=W)


def test_an_input_that_is_only_printed_is_fed(capfd):
    builder, y, _ = scaled(W)
    builder.aiGraphcore.printtensor([builder.addInputTensor("FLOAT", [1], "shown")])
    run(inference(builder, [y]), x=W, shown=np.float32([4.25]))
    assert "4.25" in capfd.readouterr().err


@pytest.mark.parametrize("name", ["w", "misspelt"])
def test_a_feed_that_would_be_ignored_is_refused(name):
    builder, y, _ = scaled(W)
    with pytest.raises(popart.popart_exception, match=f"'{name}'"):
        run(inference(builder, [y]), x=W, **{name: 2 * W})


def test_int64_data_that_does_not_fit_an_int32_input_is_refused():
    builder = popart.Builder()
    y = builder.aiOnnx.neg([builder.addInputTensor("INT32", [1], "x")])
    with pytest.raises(popart.popart_exception, match="out of range"):
        run(inference(builder, [y]), x=np.int64([2**40]))
