"""Running random graphs on the back ends, and judging the results by NumPy's."""

import contextlib
import itertools
import math
import os
from typing import NamedTuple
from unittest import mock

import numpy as np

from random_graphs.generate import generate
from random_graphs.model import Oracle, build, is_float, subgraph
from tremula import Error
from tremula._ir import Module
from tremula._session import Session
from tremula._step import differentiate

GUARD_BYTES = 64
ALWAYS_RUN = {"lower", "checks", "attention", "fourier", "routines", "legalise", "generate"}


class Setup(NamedTuple):
    device: str
    threads: int = 1
    may_stop: bool = False  # A program that can stop plans its variables differently.
    disabled: tuple = ()


def add_gradients(module, case, inputs):
    forward = subgraph(module, case.block, [x.shape for x in inputs])
    record = differentiate(forward, forward.outputs, forward.inputs)[-1]
    call = module.main.add_op("Call", inputs, {"body": forward}, outputs=len(forward.outputs))
    outer = dict(zip(forward.outputs + forward.inputs, call.outputs + inputs, strict=True))
    arguments = [
        module.main.add_input(y.shape, y.dtype) for y in forward.outputs[: len(case.cotangents)]
    ]
    arguments += [outer[x] for x in record.saved]
    count = len(record.required)
    call = module.main.add_op("Call", arguments, {"body": record.gradient}, outputs=count)
    found = dict(zip(record.required, call.outputs, strict=True))
    return [found.get(x) or zeros_like(module.main, x) for x in forward.inputs]


def zeros_like(graph, x):
    zero = graph.add_constant(np.zeros((), x.dtype))
    return graph.add_op("Expand", [zero, graph.add_sizes(x.shape)]).outputs[0]


def add_case(module, case, shapes=None):
    """Gives the inputs of the case, and its outputs."""
    inputs = [
        module.main.add_variable(x.shape, x.dtype, data=x)
        if index in case.variables
        else module.main.add_input(shapes[index] if shapes else x.shape, x.dtype)
        for index, x in enumerate(case.feeds[0])
    ]
    if case.cotangents is None:
        return inputs, build(module.main, case.block, inputs)
    return inputs, add_gradients(module, case, inputs)


def run_between_guards(session, feeds):
    """Gives the outputs. Raises if the run wrote to an input, or beside an output."""
    shapes = session.shapes(0, len(session.streams))
    streams = [
        s._replace(shape=n) for s, n in zip(session.streams, shapes, strict=True) if s.is_output
    ]
    sizes = [math.prod(stream.shape) * stream.dtype.itemsize for stream in streams]
    padded = [np.full(size + 2 * GUARD_BYTES, 0xFF, np.uint8) for size in sizes]
    outputs = [x[GUARD_BYTES:-GUARD_BYTES] for x in padded]
    copies = [np.array(x, order="C") for x in feeds]
    session.run((*copies, *outputs))
    if any(x.tobytes() != copy.tobytes() for x, copy in zip(feeds, copies, strict=True)):
        raise Error("the run changed one of its inputs")
    if any(min(x[:GUARD_BYTES].min(), x[-GUARD_BYTES:].min()) != 0xFF for x in padded):
        raise Error("the run wrote beside one of its outputs")
    return [y.view(s.dtype).reshape(s.shape) for y, s in zip(outputs, streams, strict=True)]


def execute(cases, setup, passes=None):
    """For each case: the outputs of each run, then its variables. Adds to the list `passes`."""
    module, results = Module(), [[] for _ in cases]
    ends = [add_case(module, case) for case in cases]
    module.main.set_outputs([y for _, outputs in ends for y in outputs])
    stop = [np.array(False)] * setup.may_stop
    for _ in stop:
        module.main.add_op("Abort", [module.main.add_input((), np.bool_)], outputs=0)
    note = None if passes is None else lambda name, _: passes.append(name)
    settings = {"TREMULA_DEVICE": setup.device, "TREMULA_NUM_THREADS": str(setup.threads)}
    with mock.patch.dict(os.environ, settings, TREMULA_CHECK_MEMORY="1"):
        session = Session(module, disabled_passes=setup.disabled, on_program=note)
    for run in range(len(cases[0].feeds)):
        feeds = []
        for case, (inputs, _) in zip(cases, ends, strict=True):
            feeds += [x for index, x in enumerate(case.feeds[run]) if index not in case.variables]
            feeds += case.cotangents or []
            for index in case.rewritten:
                session.write_variable(inputs[index], case.feeds[run][index])
        arrays = iter(run_between_guards(session, feeds + stop))
        for result, (_, outputs) in zip(results, ends, strict=True):
            result += itertools.islice(arrays, len(outputs))
    for case, result, (inputs, _) in zip(cases, results, ends, strict=True):
        if case.cotangents is None:
            result += [session.read_variable(inputs[index]) for index in sorted(case.variables)]
    return results


def predict(case, noise=None):
    finals, results, kept = case.feeds[0], [], case.variables - case.rewritten
    for feeds in case.feeds:
        feeds = [finals[index] if index in kept else x for index, x in enumerate(feeds)]
        outputs, finals = Oracle(noise).run(case.block, feeds)
        results += outputs
    return results + [finals[index] for index in sorted(case.variables)]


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


def terms(case, run, index, offset):
    """What sums to the loss, in float64, with one input moved."""
    feeds = [x + offset if i == index else x for i, x in enumerate(case.feeds[run])]
    outputs, _ = Oracle(wide=True).run(case.block, feeds)
    return np.concatenate(
        [(y * dy).ravel() for y, dy in zip(outputs, case.cotangents, strict=True)]
    )


def slope_at(case, run, index, at):
    offset = np.zeros(case.feeds[run][index].shape)
    offset[at] = 1e-6
    return (terms(case, run, index, offset) - terms(case, run, index, -offset)).sum() / 2e-6


def gradient_fault(case, results, earlier):
    """Compares with finite differences in float64, along one direction for each gradient.

    Later results must also match, element by element, the first ones, which `earlier` keeps.
    """
    if not earlier:
        earlier += results
    for index, (actual, first) in enumerate(zip(results, earlier, strict=True)):
        size = max(abs(x).max(initial=1) for x in earlier)
        is_far = ~(abs(actual - first) <= (1e-3 if first.dtype == np.float32 else 1e-9) * size)
        if size < 1e4 and (is_far & np.isfinite(first)).any():
            at = tuple(np.argwhere(is_far)[0].tolist())
            # Where terms cancel, rounding leaves the first result as far from the truth.
            truth = slope_at(case, *divmod(index, len(case.block.inputs)), at)
            if not abs(actual[at] - truth) <= 4 * abs(first[at] - truth) < size:
                found = f"is {actual[at]}, was {first[at]}"
                return f"gradient {index}{list(at)} {found}, should be {truth}"
    if earlier[0] is not results[0]:
        return None
    rng = np.random.default_rng(case.seed)
    for index, gradient in enumerate(results[-len(case.block.inputs) :]):
        direction = rng.uniform(0.5, 1, gradient.shape) * rng.choice([-1, 1], gradient.shape)
        centre = terms(case, -1, index, 0 * direction)
        slopes = [
            ((terms(case, -1, index, h * direction) - centre) / h).sum()
            for h in (1e-7, -1e-7, 1e-4, -1e-4)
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
def faults(cases, setup, passes=None, predictions=None):
    """Gives a message, or None, for each case."""
    try:
        results = execute(cases, setup, passes)
    except Error as error:
        if len(cases) == 1:
            return [str(error)]
        alone = [faults([case], setup)[0] for case in cases]
        return alone if any(alone) else [str(error)] * len(cases)
    known = {} if predictions is None else predictions
    return [
        (value_fault if case.cotangents is None else gradient_fault)(
            case, result, known.setdefault(case, [])
        )
        for case, result in zip(cases, results, strict=True)
    ]


def faults_alone(case, setup):
    known = {}
    setups = dict.fromkeys([Setup("reference"), setup])
    return next(filter(None, (faults([case], each, None, known)[0] for each in setups)), None)


def removals(block):
    """Lists and positions in them that can go while the block stays valid."""
    used = {*block.outputs, *(x for node in block.nodes for x in node.inputs)}
    for index, node in reversed(list(enumerate(block.nodes))):
        if not used & set(node.outputs):
            yield block.nodes, index
        for body in node.bodies.values():
            yield from removals(body)


def shrink(case, setup):
    """Drops outputs and ops for as long as the case still fails."""
    while True:
        outputs = case.block.outputs if case.cotangents is None else []
        for items, index in itertools.chain(
            ((outputs, i) for i in range(len(outputs))), removals(case.block)
        ):
            item = items.pop(index)
            if faults_alone(case, setup):
                break
            items.insert(index, item)
        else:
            return


def describe(case, setup, fault, shrinks):
    where = f"seed {case.seed} with {setup}"
    if not faults_alone(case, setup):
        where += ", only beside the other graphs of its batch"
    elif shrinks:
        shrink(case, setup)
        fault = faults_alone(case, setup)
    module = Module()
    with contextlib.suppress(Error):  # Then the graph ends at the op that was refused.
        subgraph(module, case.block, [x.shape for x in case.block.inputs])
    return f"{where}: {fault}\ninputs {sorted(case.variables)} are variables\n{module}"


def check(seeds, backend="cpu", all_passes=False, shrinks=False):
    """Compiles the seeds' graphs as one program, and gives a report of each failure.

    A back end runs with all its passes, and again without each in turn. That takes one that
    compiles long, so unless `all_passes` is set it leaves out one pass at random, for one batch
    in three.
    """
    cases, predictions, reports = [generate(seed) for seed in seeds], {}, {}
    rng = np.random.default_rng(seeds[0])

    def attempt(setup, passes=None):
        for case, fault in zip(cases, faults(cases, setup, passes, predictions), strict=True):
            if fault and case.seed not in reports:
                reports[case.seed] = describe(generate(case.seed), setup, fault, shrinks)

    for device in dict.fromkeys(["reference", backend]):
        setup, passes = Setup(device, int(rng.choice([1, 1, 2, 3])), rng.random() < 0.3), ["reuse"]
        attempt(setup, passes)
        passes = sorted(set(passes) - ALWAYS_RUN)
        if device != "reference" and not all_passes:
            passes = [str(rng.choice(passes))] * (rng.random() < 1 / 3)
        for name in passes:
            attempt(setup._replace(disabled=(name,)))
    return list(reports.values())
