"""Running random graphs on the back ends, and judging the results by NumPy's."""

import contextlib
import itertools
import os
from unittest import mock

import numpy as np

from harness import step
from random_graphs.generate import generate
from random_graphs.model import Oracle, build, is_float, subgraph
from tremula import Error
from tremula._ir import Module
from tremula._session import Session
from tremula._step import differentiate

RUNS = 2


def add_gradients(module, case, inputs):
    forward = subgraph(module, case.block)
    record = differentiate(forward, forward.outputs, forward.inputs)[-1]
    call = module.main.add_op("Call", inputs, {"body": forward}, outputs=len(forward.outputs))
    outer = dict(zip(forward.outputs + forward.inputs, call.outputs + inputs, strict=True))
    arguments = [module.main.add_input(dy.shape, dy.dtype) for dy in case.cotangents]
    arguments += [outer[x] for x in record.saved]
    count = len(record.required)
    call = module.main.add_op("Call", arguments, {"body": record.gradient}, outputs=count)
    found = dict(zip(record.required, call.outputs, strict=True))
    return [
        found.get(x) or module.main.add_constant(np.zeros(x.shape, x.dtype)) for x in forward.inputs
    ]


def assemble(cases):
    """One module for all the cases, its feeds, and each case's output count and variables."""
    module, feeds, outputs, ends = Module(), [], [], []
    for case in cases:
        inputs = [
            module.main.add_variable(x.shape, x.dtype, data=x)
            if index in case.variables
            else module.main.add_input(x.shape, x.dtype)
            for index, x in enumerate(case.feeds)
        ]
        feeds += [x for index, x in enumerate(case.feeds) if index not in case.variables]
        feeds += case.cotangents or []
        is_plain = case.cotangents is None
        results = (
            build(module.main, case.block, inputs)
            if is_plain
            else add_gradients(module, case, inputs)
        )
        outputs += results
        ends.append((len(results), [inputs[index] for index in sorted(case.variables)]))
    module.main.set_outputs(outputs)
    return module, feeds, ends


def execute(cases, device, disabled=(), passes=None):
    """For each case: the outputs of each run, then its variables. Adds to the list `passes`."""
    module, feeds, ends = assemble(cases)
    note = None if passes is None else lambda name, _: passes.append(name)
    with mock.patch.dict(os.environ, TREMULA_DEVICE=device, TREMULA_CHECK_MEMORY="1"):
        session = Session(module, disabled_passes=disabled, on_program=note)
    copies = [x.copy() for x in feeds]
    runs = [iter(step(session, *copies)) for _ in range(RUNS)]
    if any(x.tobytes() != copy.tobytes() for x, copy in zip(feeds, copies, strict=True)):
        raise Error("the run changed one of its inputs")
    return [
        [next(run) for run in runs for _ in range(count)] + [*map(session.read_variable, variables)]
        for count, variables in ends
    ]


def predict(case, noise=None):
    feeds, results = list(case.feeds), []
    for _ in range(RUNS):
        outputs, finals = Oracle(noise).run(case.block, feeds)
        results += outputs
        for index in case.variables:
            feeds[index] = finals[index]
    return results + [feeds[index] for index in sorted(case.variables)]


def strays(actual, predictions):
    """The elements that lie outside what the predictions allow."""
    if not is_float(actual.dtype):
        stack = np.array(predictions)
        return (stack == stack[0]).all(0) & (actual != stack[0])
    stack, actual = np.array(predictions).astype(np.float64), actual.astype(np.float64)
    same = (stack == actual) | (np.isnan(stack) & np.isnan(actual))
    is_settled = np.isfinite(stack).all(0) | (stack == stack[0]).all(0) | np.isnan(stack).all(0)
    is_near = abs(actual - stack[0]) <= 4 * np.ptp(stack, axis=0)
    return is_settled & ~same.any(0) & ~is_near


def value_fault(case, results, predictions):
    """`predictions` grows, since a near miss deserves more samples of the rounding."""
    for samples in (1, 3, 12, 60):
        while len(predictions) < samples:
            noise = np.random.default_rng([case.seed, len(predictions)])
            predictions.append(predict(case, noise if predictions else None))
        fault = None
        for index, (actual, *expected) in enumerate(zip(results, *predictions, strict=True)):
            if (actual.dtype, actual.shape) != (expected[0].dtype, expected[0].shape):
                types = (f"{x.dtype}{x.shape}" for x in (actual, expected[0]))
                return f"result {index} is {', not '.join(types)}"
            if (wrong := strays(actual, expected)).any():
                at = tuple(np.argwhere(wrong)[0].tolist())
                fault = f"result {index}{list(at)} is {actual[at]}, not {expected[0][at]}"
        if not fault:
            break
    return fault


def gradient_fault(case, results, _):
    """Compares each gradient, along one direction, with finite differences in float64."""
    rng = np.random.default_rng(case.seed)

    def terms(index, offset):
        feeds = [x + offset if i == index else x for i, x in enumerate(case.feeds)]
        outputs, _ = Oracle(wide=True).run(case.block, feeds)
        return np.concatenate(
            [(y * dy).ravel() for y, dy in zip(outputs, case.cotangents, strict=True)]
        )

    for index, gradient in enumerate(results[-len(case.feeds) :]):
        direction = rng.uniform(0.5, 1, gradient.shape) * rng.choice([-1, 1], gradient.shape)
        centre = terms(index, 0 * direction)
        slopes = [
            ((terms(index, h * direction) - centre) / h).sum() for h in (1e-7, -1e-7, 1e-4, -1e-4)
        ]
        actual, size = (
            (gradient * direction).sum(),
            abs(gradient * direction).sum() + abs(centre).sum(),
        )
        tolerance = (1e-3 if gradient.dtype == np.float32 else 1e-5) * (1 + np.nan_to_num(size))
        is_tame = abs(centre).max(initial=0) < 1e6 and np.ptp(slopes) < 1e-2 * (1 + abs(slopes[0]))
        if is_tame and not abs(actual - np.mean(slopes[:2])) <= tolerance + np.ptp(slopes[:2]):
            return f"the gradient of input {index} has slope {actual}, not {slopes[0]}"
    return None


@np.errstate(all="ignore")
def faults(cases, device, disabled=(), passes=None, predictions=None):
    """Gives a message, or None, for each case."""
    try:
        results = execute(cases, device, disabled, passes)
    except Error as error:
        if len(cases) == 1:
            return [str(error)]
        alone = [faults([case], device, disabled)[0] for case in cases]
        return alone if any(alone) else [str(error)] * len(cases)
    known = {} if predictions is None else predictions
    return [
        (value_fault if case.cotangents is None else gradient_fault)(
            case, result, known.setdefault(case, [])
        )
        for case, result in zip(cases, results, strict=True)
    ]


def removals(block):
    """Lists and positions in them that can go while the block stays valid."""
    used = {*block.outputs, *(x for node in block.nodes for x in node.inputs)}
    for index, node in reversed(list(enumerate(block.nodes))):
        if not used & set(node.outputs):
            yield block.nodes, index
        for body in node.bodies.values():
            yield from removals(body)


def shrink(case, device, disabled):
    """Drops outputs and ops for as long as the case still fails."""
    while True:
        outputs = case.block.outputs if case.cotangents is None else []
        for items, index in itertools.chain(
            ((outputs, i) for i in range(len(outputs))), removals(case.block)
        ):
            item = items.pop(index)
            if faults([case], device, disabled)[0]:
                break
            items.insert(index, item)
        else:
            return


def describe(case, device, disabled, fault, shrinks):
    where = f"seed {case.seed} on {device}" + "".join(f" without {name}" for name in disabled)
    if not faults([case], device, disabled)[0]:
        where += ", only beside the other graphs of its batch"
    elif shrinks:
        shrink(case, device, disabled)
        fault = faults([case], device, disabled)[0]
    module = Module()
    with contextlib.suppress(Error):  # Then the graph ends at the op that was refused.
        subgraph(module, case.block)
    return f"{where}: {fault}\ninputs {sorted(case.variables)} are variables\n{module}"


def check(seeds, devices=("reference", "cpu"), all_passes=False, shrinks=False):
    """Compiles the seeds' graphs as one program, and gives a report of each failure.

    Each device runs with all its passes, then without one: each in turn, or one at random.
    """
    cases, predictions, reports = [generate(seed) for seed in seeds], {}, {}
    for device in devices:
        passes = ["reuse"]
        found = {(): faults(cases, device, (), passes, predictions)}
        passes = sorted(set(passes) - {"lower"})
        for name in passes if all_passes else [np.random.default_rng(seeds[0]).choice(passes)]:
            found[(str(name),)] = faults(cases, device, [str(name)], None, predictions)
        for disabled, messages in found.items():
            for case, fault in zip(cases, messages, strict=True):
                if fault and case.seed not in reports:
                    reports[case.seed] = describe(
                        generate(case.seed), device, disabled, fault, shrinks
                    )
    return list(reports.values())
