"""PyTorch's own samples of ops and modules, under torch.compile: results and gradients.

`cd tests && python -m torch_programs.samples ops|modules`. Importing them needs `expecttest`.
"""

import argparse
import copy
import gc
import logging
import multiprocessing
import re
import sys
import warnings
from collections import Counter
from functools import partial

import torch
from torch.testing._internal import common_methods_invocations as ops
from torch.utils._pytree import tree_leaves

VERDICTS = "left out", "native", "partly", "WRONG", "crash"  # From best to worst.
ARBITRARY = re.compile(r"(new_)?empty.*|resize_.*|rand.*")
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
SECONDS = 120


class Notes(logging.Handler):
    """What the back end says that it left to PyTorch."""

    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


NOTES = Notes()


def outcome(function, operands, backend, *, gradients):
    """The results, the operands afterwards, and their gradients for seeded cotangents."""
    torch._dynamo.reset()
    function, operands = copy.deepcopy((function, operands))
    state = [*function.parameters(), *function.buffers()] if hasattr(function, "buffers") else []
    tensors = [x for x in tree_leaves(operands) if torch.is_tensor(x)] + state

    def call(args, kwargs):
        return function(*args, **kwargs)

    with torch.set_grad_enabled(gradients):
        results = (torch.compile(call, backend=backend) if backend else call)(*operands)
    results = tree_leaves(results)
    needs = [torch.is_tensor(y) and y.requires_grad for y in results]
    graded = [y for y, needed in zip(results, needs, strict=True) if needed]
    sources = [x for x in tensors if x.requires_grad]
    if not (gradients and graded and sources):
        return results, tensors, needs
    random = torch.Generator().manual_seed(0)
    cotangents = [torch.randn(y.shape, generator=random).to(y.dtype) for y in graded]
    found = torch.autograd.grad(graded, sources, cotangents, allow_unused=True)
    found = [
        torch.zeros_like(x) if dx is None else dx for x, dx in zip(sources, found, strict=True)
    ]
    return results, tensors, needs, found


def judge(run, backend, expected, tolerance):
    NOTES.lines.clear()
    try:
        actual = run(backend)
    except Exception as failure:
        return "crash", f"{type(failure).__name__}: {failure}"
    try:
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    except (AssertionError, TypeError, ValueError) as failure:
        return "WRONG", str(failure)
    return ("partly", NOTES.lines[0].partition(": ")[2]) if NOTES.lines else ("native", "")


def check(function, operands, options):
    run = partial(outcome, function, operands, gradients=options.gradients)
    tolerance, state = TOLERANCES.get(options.dtype, 2e-4), torch.get_rng_state()
    try:
        expected = run(None)
    except Exception:
        return "left out", ""
    if not torch.equal(state, torch.get_rng_state()):
        return "left out", ""
    verdict, reason = judge(run, "tremula", expected, tolerance)
    if verdict in VERDICTS[3:] and judge(run, "eager", expected, tolerance)[0] != "native":
        return "left out", ""
    return verdict, reason


def op_samples(op, options):
    if ARBITRARY.fullmatch(op.name) or not op.supports_dtype(options.dtype, "cpu"):
        return
    if op.supports_autograd or not options.gradients:
        for each in op.sample_inputs("cpu", options.dtype, requires_grad=options.gradients):
            yield op.op, ((each.input, *each.args), each.kwargs)


def module_samples(module, options):
    for training in (True, False)[: 1 + module.train_and_eval_differ]:
        for each in module.module_inputs_func(module, "cpu", options.dtype, True, training):
            made, given = each.constructor_input, each.forward_input
            layer = module.module_cls(*made.args, **made.kwargs).to(options.dtype)
            yield layer.train(training), (given.args, given.kwargs)


def work(samples, options, pipe):
    torch.manual_seed(0)
    samples, found = list(samples()), [("left out", "")]
    count = min(options.samples, len(samples))
    for index in (i * len(samples) // count for i in range(count)):
        verdict, reason = check(*samples[index], options)
        found.append((verdict, reason and f"sample {index}: {' '.join(reason.split())[:300]}"))
    pipe.send(max(found, key=lambda each: VERDICTS.index(each[0])))


def in_own_process(samples, options):
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=work, args=(samples, options, writer))
    child.start()
    writer.close()
    try:
        return reader.recv() if reader.poll(SECONDS) else ("crash", "no answer")
    except EOFError:
        return "crash", "its process ended"
    finally:
        child.kill()
        child.join()


def entries(options):
    if options.kind == "ops":
        return {op.full_name: partial(op_samples, op, options) for op in ops.op_db}
    from torch.testing._internal.common_modules import module_db

    return {module.name: partial(module_samples, module, options) for module in module_db}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["ops", "modules"])
    parser.add_argument("--only", default="", metavar="REGEX")
    parser.add_argument("--samples", type=int, default=5)
    parser.add_argument("--dtype", type=partial(getattr, torch), default=torch.float32)
    parser.add_argument("--no-gradients", dest="gradients", action="store_false")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # A pool of threads would not survive a fork.
    ops.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)
    logging.getLogger("tremula").addHandler(NOTES)
    logging.getLogger("tremula").setLevel(logging.INFO)
    check(torch.sin, ((torch.ones(1, requires_grad=True),), {}), options)  # Imports, once.
    gc.freeze()
    tally = Counter()
    for name, samples in entries(options).items():
        if re.search(options.only, name):
            verdict, reason = in_own_process(samples, options)
            tally[verdict] += 1
            print(f"{verdict:9}{name}  {reason}".rstrip(), flush=True)
    print(", ".join(f"{tally[verdict]} {verdict}" for verdict in VERDICTS))
    sys.exit(tally["WRONG"] + tally["crash"] > 0)


if __name__ == "__main__":
    main()
