"""The private names that libraries built on PopTorch use."""

import importlib.metadata
import importlib.util

import pytest
import torch
from torch import nn

import poptorch
from poptorch._utils import combine_batch_tensors_gen
from torch_compare import Function

pytestmark = pytest.mark.usefixtures("reference")
X = torch.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0], [7.0, 8.0]])


def test_the_version_is_among_the_installed_ones():
    assert importlib.metadata.version("poptorch") == poptorch.__version__


def test_poptorchs_own_keys():
    options = poptorch.Options().deviceIterations(2)
    options._Popart.set("saveInitializersToFile", "weights.onnx").set("enableExplicitIR", True)
    options._Popart.set("accumulateOuterFragmentSettings.excludedVirtualGraphs", ["0"])
    options._Popart.set("hardwareInstrumentations", {0, 1}).set("device_iterations", 2)
    model = poptorch.inferenceModel(Function(torch.neg), options)
    assert model(X).equal(-X) and model._executable_inputs.args[0].shape == X.shape
    for key, value in [("device_iterations", 3), ("random_seed", 1), ("saveInitialisers", "w")]:
        options = poptorch.Options()
        options._Popart.set(key, value)
        with pytest.raises(poptorch.Error, match=key):
            poptorch.inferenceModel(Function(torch.neg), options)(X)


def test_functions_are_replaced_while_a_model_is_traced(monkeypatch):
    class Layer(nn.Module):
        def forward(self, x):
            return x

    class Manager:
        def replace(self):
            events.append("replace")
            self.original, Layer.forward = Layer.forward, lambda _, x: -x

        def restore(self):
            Layer.forward = self.original

    events, spec = [], importlib.util.find_spec("poptorch._poplar_executor")
    spec.loader.exec_module(module := poptorch._poplar_executor)
    monkeypatch.setattr(module._OverwriteContextManager, "_subsitution_manager_types", [])
    module._OverwriteContextManager.registerSubsitutionManager(Manager)
    model = poptorch.inferenceModel(nn.Sequential(Layer()))
    assert isinstance(model, module.PoplarExecutor)
    assert all(model(X).equal(-X) for _ in range(3)) and Layer()(X).equal(X)
    assert events == ["replace"]


def test_batches_are_combined():
    first, second = combine_batch_tensors_gen([[X[:1], X[1]], [X[2:], X[3]]])
    assert first.equal(X[[0, 2, 3]]) and second.tolist() == [3, 4, 7, 8]


def test_ops_under_torch_ops():
    ops = torch.ops.poptorch

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.ones(2))

        def forward(self, x):
            ops.push_name_scope("scope")
            y = ops.recomputation_checkpoint(ops.internal_cast(x * self.w, "FLOAT16"))
            y = ops.dynamic_slice(ops.set_available_memory(y, 0.5), 0, torch.tensor(1), 2, 1)
            ops.pop_name_scope()
            return y, ops.identity_loss(y, 0)

    model = Model()
    y, _ = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 1))(X)
    assert y.dtype == torch.float16 and y.equal(X[1:3].half())
    assert model.w.tolist() == [-7, -9]
    with pytest.raises(poptorch.Error, match="for_loop"):
        poptorch.inferenceModel(Function(lambda x: ops.start_for_loop([x])))(X)


@pytest.mark.parametrize(
    ("name", "attributes", "expected"),
    [
        ("AllReduce", {}, X.sum(0).expand(4, 2)),
        (
            "AllReduce",
            {"__collectiveOperator": 4, "__collectiveCommGroup": [1, 2]},
            X[[1, 1, 3, 3]],
        ),
        ("AllGather", {}, X.flatten().expand(4, 8)),
        ("AllGather", {"__collectiveReplicaGrouping": [4, 2, 2]}, X[[0, 2, 1, 3] * 2].view(4, 4)),
        (
            "ReduceScatter",
            {"__collectiveCommGroup": [1, 2]},
            torch.tensor([[4.0], [6], [12], [14]]),
        ),
    ],
)
def test_collectives(name, attributes, expected):
    def function(x):
        example = torch.zeros(expected[:1].shape)
        return poptorch.custom_op(
            [x], f"Replicated{name}", "ai.graphcore", 1, [example], attributes
        )[0]

    model = poptorch.inferenceModel(Function(function), poptorch.Options().replicationFactor(4))
    assert model(X).equal(expected)
