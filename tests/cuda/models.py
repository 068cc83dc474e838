"""ResNet-50 and BERT-base at full batch, for inference and training, against PyTorch's results."""

import argparse
import copy
import statistics
import time
import traceback

import torch
import torch.nn.functional as F
import torchvision
import transformers

import poptorch

BATCH, TOKENS, STEPS, TIMED_STEPS = 64, 128, 3, 20
RATE, TOLERANCE = 1e-4, 2e-2  # Both sides use TF32.


class Step(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x, labels):
        y = self.network(x)
        y = getattr(y, "logits", y)
        return F.cross_entropy(y, labels) if self.training else y


def resnet(small):
    layers = [1] * 4 if small else [3, 4, 6, 3]
    options = {"width_per_group": 8} if small else {}
    network = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, layers, **options)
    return network, torch.randn((4, 3, 33, 33) if small else (BATCH, 3, 224, 224))


def bert(small):
    sizes = {"num_hidden_layers": 1, "hidden_size": 48, "intermediate_size": 64} if small else {}
    config = transformers.BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    ids = torch.randint(config.vocab_size, (2 if small else BATCH, TOKENS))
    return transformers.BertForSequenceClassification(config), ids


def in_pytorch(model, device):
    """As in Tremula, a step starts and ends in the host's memory."""
    model = copy.deepcopy(model).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), RATE, fused=True)

    def step(*batch):
        with torch.set_grad_enabled(model.training):
            y = model(*(x.to(device) for x in batch))
        if model.training:
            y.backward()
            optimizer.step()
            optimizer.zero_grad()
        return y.detach().cpu()

    return step


def in_tremula(model):
    if not model.training:
        return poptorch.inferenceModel(model)
    return poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), RATE))


def milliseconds(step, batch, count):
    times = []
    for _ in range(count):
        start = time.perf_counter()
        step(*batch)
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def compare(make, trains, options):
    torch.manual_seed(0)
    network, x = make(options.small)
    model, batch = Step(network).train(trains), (x, torch.randint(2, (len(x),)))
    theirs, ours = in_pytorch(model, "cpu" if options.small else "cuda"), in_tremula(model)
    for _ in range(STEPS):  # The later ones replay a graph.
        expected = theirs(*batch)
        error = (ours(*batch) - expected).norm() / expected.norm()
        assert error < TOLERANCE, f"the relative error is {error}"
    if not options.time:
        return f"relative error {error:.1e}"
    count = 1 if options.small else TIMED_STEPS
    peer, own = (milliseconds(step, batch, count) for step in (theirs, ours))
    return f"PyTorch {peer:.3g} ms, Tremula {own:.3g} ms, ratio {peer / own:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="for the simulator")
    parser.add_argument("--time", action="store_true")
    options, failures = parser.parse_args(), 0
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
    print("The CPU" if options.small else torch.cuda.get_device_name())
    for make in resnet, bert:
        for trains, mode in enumerate(["inference", "training"]):
            try:
                print(f"{make.__name__} {mode}: {compare(make, bool(trains), options)}")
            except Exception:
                failures += 1
                traceback.print_exc()
    print(f"{failures} failed")
    return failures


if __name__ == "__main__":
    raise SystemExit(main())
