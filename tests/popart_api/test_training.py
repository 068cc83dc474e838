import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import popart
from popart_models import floats, options, replicated, run, scaled, training, weight, with_dropout

W, X = floats(3), floats(3, seed=1)
GRADIENT = popart.reservedGradientPrefix()


def sgd(rate):
    return popart.SGD({"defaultLearningRate": (rate, False)})


def test_anchors_of_gradients_are_loss_scaled_and_of_weights_are_updated(device):
    builder, _, loss = scaled(W)
    optimizer = popart.ConstSGD(0.5, loss_scaling=8)
    result = run(training(builder, [GRADIENT + "w", GRADIENT + "x", "w"], loss, optimizer), x=X)
    assert_allclose(result[GRADIENT + "w"], 8 * X)
    assert_allclose(result[GRADIENT + "x"], 8 * W)
    assert_allclose(result["w"], W - 0.5 * X, rtol=1e-6)


@pytest.mark.parametrize(
    "optimizer, step",
    [
        (popart.SGD({"defaultMomentum": (0.9, True), "defaultDampening": (0.5, True)}), 0.05 * X),
        (popart.Adam({"defaultWeightDecay": (0.5, True)}), 0.1 * (np.sign(X) + 0.5 * W)),
        (popart.Adam({}, popart.AdamMode.AdaMax), 0.1 * np.sign(X)),
        (popart.Adaptive({}), 0.1 * np.sign(X)),
        (popart.Adaptive({}, popart.AdaptiveMode.AdaGrad), 0.01 * np.sign(X)),
    ],
)
def test_the_first_step_with_poparts_defaults(optimizer, step):
    builder, _, loss = scaled(W)
    session = training(builder, [], loss, optimizer)
    run(session, x=X)
    assert_allclose(W - weight(session, "w"), step, rtol=1e-3)


@pytest.mark.parametrize("reduction, combine", [("Sum", np.sum), ("Mean", np.mean)])
def test_gradients_combine_over_micro_batches_and_replicas(reduction, combine):
    builder, _, loss = scaled(W)
    settings = replicated(2, enableGradientAccumulation=True, accumulationFactor=4)
    settings.accumulationAndReplicationReductionType = popart.ReductionType[reduction]
    session, x = training(builder, [], loss, sgd(1), userOptions=settings), floats(4, 2, 3)
    run(session, x=x)
    assert_allclose(weight(session, "w"), W - combine(x, axis=(0, 1)), atol=1e-6)


def test_each_group_of_replicas_trains_its_own_copy():
    builder, first = popart.Builder(), floats(2, 3)
    groups = popart.VariableSettings(popart.CommGroup(popart.CommGroupType.Orthogonal, 2))
    w = builder.addInitializedInputTensor(first, groups, "w")
    y = builder.aiOnnx.mul([builder.addInputTensor("FLOAT", [3], "x"), w])
    loss = builder.aiGraphcore.identityloss([y], popart.ReductionType.Sum)
    session = training(builder, [], loss, sgd(1), userOptions=replicated(4))
    run(session, x=(x := floats(4, 3, seed=2)))
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO({w: (trained := np.empty_like(first))}))
    assert_allclose(trained, first - x[:2] - x[2:], atol=1e-6)


def test_settings_of_one_weight_and_a_new_rate():
    builder, _, loss = scaled(W)

    def own(rate):
        optimizer = sgd(100)
        optimizer.insertSpecific("w", {"learningRate": (rate, False)})
        return optimizer

    session = training(builder, [], loss, own(1))
    run(session, x=X)
    session.updateOptimizerFromHost(own(2))
    run(session, x=X)
    assert_allclose(weight(session, "w"), W - 3 * X, rtol=1e-6)


@pytest.mark.parametrize(
    "new, text",
    [
        (popart.ConstSGD(0.5), "learningRate"),
        (popart.Adam({"defaultLearningRate": (1, False)}), "method"),
        (popart.SGD({"defaultLearningRate": (9, False), "lossScaling": (2, True)}), "lossScaling"),
    ],
)
def test_an_optimizer_that_needs_another_program_is_refused(new, text):
    builder, _, loss = scaled(W)
    session = training(builder, [], loss, sgd(1))
    with pytest.raises(popart.popart_exception, match=text):
        session.updateOptimizerFromHost(new)
    run(session, x=X)
    assert_allclose(weight(session, "w"), W - X)


@pytest.mark.parametrize(
    "values",
    [{"lr": (1, True)}, {"defaultLearningRate": 0.1}, {"defaultMomentum": (-1, True)}],
)
def test_bad_settings_are_named(values):
    with pytest.raises(popart.popart_exception, match=next(iter(values))):
        popart.SGD(values)


def test_anchors_of_the_optimizers_settings_follow_its_updates():
    def optimizer(rate):
        values = {"defaultLearningRate": (rate, False), "defaultWeightDecay": (0.25, True)}
        return popart.SGD(values | {"defaultDampening": (0.5, True), "lossScaling": (8, True)})

    builder, _, loss = scaled(W)
    prefixes = "ScaledLearningRate0", "WeightDecayScaleFactor0", "LearningRate"
    names = [getattr(popart, f"reservedDefault{x}Prefix")() + "FLOAT" for x in prefixes]
    session = training(builder, names, loss, optimizer(1), steps=2)
    session.updateOptimizerFromHost(optimizer(2))
    result = run(session, x=floats(2, 3))
    assert_array_equal([result[name] for name in names], [[0.125] * 2, [0.75] * 2, [2, 2]])
    with pytest.raises(popart.popart_exception, match="only for SGD"):
        training(builder, names, loss, popart.Adam({}))


def test_a_seed_can_be_set_before_compiling():
    builder, loss = with_dropout(64)
    late, x = training(builder, [loss], loss, sgd(0)), floats(2, 3)
    late.setRandomSeed(5)
    device = popart.DeviceManager().createCpuDevice()
    early = popart.TrainingSession(builder.getModelProto(), late.dataFlow, loss, sgd(0), device)
    early.setRandomSeed(5)
    early.prepareDevice()
    early.weightsFromHost()
    assert run(early, x=x) == run(late, x=x)


@pytest.mark.parametrize("condition", [False, True])
def test_the_gradient_follows_the_branch_taken(condition):
    builder, y, _ = scaled(W)
    product, plain = builder.createSubgraphBuilder(), builder.createSubgraphBuilder()
    product.addInputTensorFromParentGraph(y)
    product.addOutputTensor(product.aiOnnx.neg([y]))
    plain.addInputTensorFromParentGraph("w")
    plain.addOutputTensor("w")
    (z,) = builder.aiOnnx.logical_if([builder.addInputTensor("BOOL", [], "c")], 1, plain, product)
    loss = builder.aiGraphcore.identityloss([z], popart.ReductionType.Sum)
    result = run(training(builder, [GRADIENT + "w"], loss, sgd(1)), x=X, c=np.array(condition))
    assert_allclose(result[GRADIENT + "w"], -X if condition else 1)


def test_clipping_by_norm():
    builder, _, loss = scaled(W)
    clipping = [popart.ClipNormSettings.clipAllWeights(0.25)]
    session = training(builder, [], loss, popart.ConstSGD(1, clip_norm_settings=clipping))
    run(session, x=X)
    assert_allclose(W - weight(session, "w"), 0.25 * X / np.linalg.norm(X), rtol=1e-4)


def test_the_device_needs_its_weights_first_and_again_after_a_reset():
    builder, _, loss = scaled(W)
    device = popart.DeviceManager().createCpuDevice()
    model = builder.getModelProto()
    session = popart.TrainingSession(model, popart.DataFlow(1, []), loss, sgd(1), device)
    session.prepareDevice()
    stepio = popart.PyStepIO({"x": X}, {})
    for _ in range(2):
        with pytest.raises(popart.popart_exception, match="weightsFromHost"):
            session.run(stepio)
        session.weightsFromHost()
        session.run(stepio)
        assert_allclose(weight(session, "w"), W - X)
        session.resetHostWeights(model)


def test_statistics_and_resize_scales_are_not_trained():
    builder, ones = popart.Builder(), np.ones(2, np.float32)
    x = builder.addInputTensor("FLOAT", [1, 2, 2], "x")
    norm = [builder.addInitializedInputTensor(ones, name) for name in ("g", "b", "mean", "var")]
    scales = builder.addInitializedInputTensor(np.float32([1, 1, 2]))
    (y,) = builder.aiOnnx.batchnormalization([x, *norm], 1)
    loss = builder.aiGraphcore.identityloss([builder.aiOnnx.resize([y, scales])])
    session = training(builder, [], loss, popart.ConstSGD(1))
    run(session, x=floats(1, 2, 2))
    assert_allclose(weight(session, "b"), [0.5, 0.5])
    assert_array_equal([weight(session, "mean"), weight(session, "var")], 1)


def test_a_seed_that_was_read_resumes_the_random_numbers():
    builder, loss = with_dropout(64)
    session, x = training(builder, [loss], loss, sgd(0)), floats(2, 3)
    first = run(session, x=x)[loss]
    seed = session.getRandomSeed()
    second = run(session, x=x)[loss]
    session.setRandomSeed(seed)
    assert run(session, x=x)[loss] == second != first


@pytest.mark.parametrize("marked", [False, True])
def test_recomputation_lowers_the_planned_memory_and_keeps_the_result(marked):
    def trained(recomputes):
        builder = popart.Builder()
        y = builder.addInputTensor("FLOAT", [256, 4], "x")
        w = builder.addInitializedInputTensor(floats(4, 4), "w")
        kind = popart.RecomputeType["Recompute" if recomputes and marked else "Undefined"]
        for _ in range(4):
            with builder.recomputeOutput(kind):
                for _ in range(4):
                    y = builder.aiOnnx.tanh([builder.aiOnnx.matmul([y, w])])
            (y,) = builder.checkpointOutput([y])
        settings = options(autoRecomputation=int(recomputes and not marked))
        loss = builder.aiGraphcore.l1loss([y], 1)
        session = training(builder, [], loss, sgd(1), userOptions=settings)
        run(session, x=floats(256, 4))
        return weight(session, "w"), int(session.getSummaryReport().split()[-1])

    (plain, plain_bytes), (recomputed, fewer_bytes) = trained(False), trained(True)
    assert_allclose(recomputed, plain, rtol=1e-5)
    assert fewer_bytes < 0.75 * plain_bytes


def test_the_forward_only_program_uses_the_trained_weights_and_leaves_them():
    builder, y, loss = scaled(W)
    settings = options(createImplicitPipeliningFwdOnlyProgram=True)
    session = training(builder, [y], loss, sgd(1), userOptions=settings)
    anchors = run(session, x=X)
    session.run("implicitPipeliningFwdOnly", popart.PyStepIO({"x": X}, anchors))
    assert_allclose(anchors[y], X * (W - X))
    assert_allclose(weight(session, "w"), W - X)
