"""What the tests run, under `mpirun` and alone: `jobs.py NAME FOLDER` saves each process's results.

Every process starts from weights of its own, so that the results show whether they are broadcast.
"""

import sys

import numpy as np

import popart
import popdist
import popdist.popart
import popxl
from popxl import ops

STEPS, BATCH = 3, 8
DATA = np.random.default_rng(0).normal(size=(STEPS, BATCH, 4)).astype(np.float32)


def first_weights(*shape):
    return np.random.default_rng(1 + popdist.getInstanceIndex()).normal(size=shape).astype("f")


def own_rows(batch):
    """With a leading axis for this process's replicas."""
    return batch.reshape(popdist.getNumInstances(), popdist.getNumLocalReplicas(), -1, 4)[
        popdist.getInstanceIndex()
    ]


def train_poptorch():
    import torch

    import popdist.poptorch
    import poptorch

    class Model(torch.nn.Linear):
        def forward(self, x):
            return poptorch.identity_loss(super().forward(x).tanh().square(), "mean")

    torch.manual_seed(popdist.getInstanceIndex())
    model, options = Model(4, 3), popdist.poptorch.Options().randomSeed(1)
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=0.1, max_grad_norm=0.1)
    trainer = poptorch.trainingModel(model, options, optimizer)
    for batch in DATA:
        size = BATCH // popdist.getNumTotalReplicas()
        [own] = poptorch.DataLoader(options, torch.from_numpy(batch), size, shuffle=True)
        trainer(own)
    return {"poptorch": model.weight.detach().numpy()}


def train_popart():
    builder, options = popart.Builder(), popart.SessionOptions()
    popdist.popart.configureSessionOptions(options)
    options.accumulationAndReplicationReductionType = popart.ReductionType.Mean
    x = builder.addInputTensor("FLOAT", own_rows(DATA[0]).shape[1:])
    w = builder.addInitializedInputTensor(first_weights(4, 3))
    y = builder.aiOnnx.tanh([builder.aiOnnx.matmul([x, w])])
    loss = builder.aiGraphcore.l1loss([y], 1.0)
    optimizer, device = popart.SGD({"defaultMomentum": (0.9, True)}), popdist.popart.getDevice()
    session = popart.TrainingSession(
        builder.getModelProto(), popart.DataFlow(1), loss, optimizer, device, userOptions=options
    )
    session.prepareDevice()
    session.weightsFromHost()
    for batch in DATA:
        session.run(popart.PyStepIO({x: own_rows(batch)}, {}))
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO({w: (trained := np.empty((4, 3), "f"))}))
    return {"popart": trained}


def train_popxl():
    """`w` is whole in each replica, and `v` is shared out among them."""
    ir = popxl.Ir(replication="popdist")
    with ir.main_graph, popxl.in_sequence():
        stream = popxl.h2d_stream(own_rows(DATA[0]).shape[1:], popxl.float32)
        x, w = ops.host_load(stream), popxl.variable(first_weights(4))
        if ir.replication_factor > 1:
            v, shard = popxl.replica_sharded_variable(first_weights(4))
            whole = ops.collectives.replicated_all_gather(shard).reshape((4,))
        else:
            v = whole = shard = popxl.variable(first_weights(4))
        change = ops.sum(ops.tanh(x * w + whole), axis=0) / BATCH
        w += ops.collectives.replicated_all_reduce(change)
        shard += ops.collectives.replicated_reduce_scatter(change)
    with popxl.Session(ir, "ipu_hw") as session:
        for batch in DATA:
            session.run({stream: own_rows(batch)})
    return {"popxl": session.get_tensor_data(w), "sharded": session.get_tensor_data(v)}


def train():
    return train_poptorch() | train_popart() | train_popxl()


def collectives():
    """Replica r of four has 10 ** r. Each result is in a variable with a value per replica."""
    ir, c = popxl.Ir(replication="popdist"), ops.collectives
    with ir.main_graph, popxl.in_sequence():
        each = ir.replica_grouping(group_size=1)
        near, far = ir.replica_grouping(group_size=2), ir.replica_grouping(stride=2, group_size=2)
        x = popxl.variable(10 ** np.arange(4, dtype=np.int32).reshape(4, 1), replica_grouping=each)
        results = {
            "sum": c.replicated_all_reduce(x),
            "max": c.replicated_all_reduce(ops.cast(x, popxl.float32), "max"),
            "near": c.replicated_all_reduce(ops.cast(x, popxl.float32), group=near),
            "far": c.replicated_all_reduce(ops.cast(x, popxl.float32), group=far),
            "gather": c.replicated_all_gather(x, group=far),
        }
        kept = {}
        for name, y in results.items():
            kept[name] = popxl.variable(np.zeros((4, y.nelms)), y.dtype, replica_grouping=each)
            ops.var_updates.copy_var_update_(kept[name], y.reshape((y.nelms,)))
    with popxl.Session(ir, "ipu_hw") as session:
        session.run()
    only = popdist.execute_on_instances({1}, lambda: 7) or 0
    return {name: session.get_tensor_data(y) for name, y in kept.items()} | {"only": only}


def raises():
    popdist.init()
    if popdist.getInstanceIndex():
        raise ValueError("this process has bad data")
    return train_popxl()


def leaves():
    popdist.init()
    if popdist.getInstanceIndex():
        sys.exit()
    return train_popxl()


if __name__ == "__main__":
    np.savez(f"{sys.argv[2]}/{popdist.getInstanceIndex()}.npz", **globals()[sys.argv[1]]())
