"""Trains a convolutional network on handwritten digits with PopXL. Needs scikit-learn."""

import numpy as np
from sklearn.datasets import load_digits
from tqdm import trange

import popxl
from popxl import ops
from popxl.ops import var_updates

BATCH, EPOCHS, HELD_OUT, LEARNING_RATE = 32, 12, 357, 3e-3
SHAPES = [(16, 1, 3, 3), (16, 1, 1), (32, 16, 3, 3), (32, 1, 1), (512, 10), (10,)]
rng = np.random.default_rng(0)


def network(x, weights):
    for kernel, bias in (weights[0:2], weights[2:4]):
        x = ops.relu(ops.conv(x, kernel, padding=(1, 1, 1, 1)) + bias)
    x = ops.max_pool(x, (2, 2), stride=(2, 2))
    return x.reshape((len(x), -1)) @ weights[4] + weights[5]


def adam(w, gradient, m, v, step):
    var_updates.accumulate_moving_average_(m, gradient, 0.9)
    var_updates.accumulate_moving_average_square_(v, gradient, 0.999)
    update = var_updates.adam_updater(m, v, time_step=step, beta1=0.9, beta2=0.999)
    var_updates.accumulate_(w, update, -LEARNING_RATE)


def train(images, labels):
    """One run of the session is one epoch: the loop over batches is part of the program."""
    ir = popxl.Ir()
    ir.num_host_transfers = batches = len(images) // BATCH
    with ir.main_graph, popxl.in_sequence():
        image_stream = popxl.h2d_stream((BATCH, 1, 8, 8), popxl.float32)
        label_stream = popxl.h2d_stream((BATCH,), popxl.int32)
        loss_stream = popxl.d2h_stream((), popxl.float32)
        weights = [popxl.variable(rng.normal(0, 0.1, shape)) for shape in SHAPES]
        state = [popxl.variable(np.zeros(size)) for shape in SHAPES for size in (shape, shape, ())]
        forward = ir.create_graph(network, image_stream.spec, weights)
        backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[1:])

        def step(weights: list[popxl.TensorByRef], state: list[popxl.TensorByRef]):
            call = ops.call_with_info(forward, ops.host_load(image_stream), weights)
            probabilities = ops.softmax(call.outputs[0], axis=-1)
            loss, dy = ops.nll_loss_with_softmax_grad(probabilities, ops.host_load(label_stream))
            ops.host_store(loss_stream, loss)
            gradients = ops.call(backward.graph, dy, inputs_dict=backward.inputs_dict(call))
            for i, (w, gradient) in enumerate(zip(weights, gradients, strict=True)):
                adam(w, gradient, *state[3 * i : 3 * i + 3])

        ops.repeat(ir.create_graph(step, weights, state), batches, weights, state)

    with popxl.Session(ir, "ipu_hw") as session, trange(EPOCHS, unit="epoch") as progress:
        for _ in progress:
            order = rng.permutation(len(images))[: batches * BATCH].reshape(batches, BATCH)
            outputs = session.run({image_stream: images[order], label_stream: labels[order]})
            progress.set_postfix(loss=outputs[loss_stream].mean())
    return [session.get_tensor_data(w) for w in weights]


def predict(images, weights):
    ir = popxl.Ir()
    with ir.main_graph:
        source = popxl.h2d_stream(images.shape, popxl.float32)
        scores = network(ops.host_load(source), [popxl.constant(w) for w in weights])
        digits = popxl.d2h_stream((len(images),), popxl.int32)
        ops.host_store(digits, ops.argmax(scores, dim=1))
    with popxl.Session(ir, "ipu_hw") as session:
        return session.run({source: images})[digits]


def main():
    data = load_digits()
    order = rng.permutation(len(data.target))
    images, labels = data.images[order, None] / 16, data.target[order]
    weights = train(images[HELD_OUT:], labels[HELD_OUT:])
    accuracy = (predict(images[:HELD_OUT], weights) == labels[:HELD_OUT]).mean()
    print(f"Accuracy on {HELD_OUT} held-out digits: {accuracy:.1%}")


if __name__ == "__main__":
    main()
