"""Running each random graph at several sizes, on the variants of one function."""

import itertools
import os
from collections import Counter
from unittest import mock

import numpy as np

from random_graphs.check import Setup, add_case, gradient_fault, run_between_guards, value_fault
from random_graphs.sized import Size, generate
from tremula import Error
from tremula._ir import Module
from tremula._session import Call, Session, new_variants


def symbols_of(cases):
    block = next(iter(cases.values())).block
    return list(dict.fromkeys(n for x in block.inputs for n in x.shape if isinstance(n, Size)))


class Batch:
    """Graphs side by side in one program. A choice has the number of a run for each."""

    def __init__(self, graphs, setup):
        self.graphs, self.setup = graphs, setup
        self.symbols = [symbols_of(cases) for cases in graphs]
        self.variants = new_variants()

    def call(self, choice):
        pairs = zip(self.symbols, choice, strict=True)
        return Call(self.variants, b"", tuple(n.runs[run] for own, run in pairs for n in own))

    def compile(self, choice):
        module, call, slots = Module(), self.call(choice), itertools.count()
        self.ends = []
        for cases, symbols, run in zip(self.graphs, self.symbols, choice, strict=True):
            sizes = {
                n: module.give_size(slot, n.runs[run], True, f"s{slot}")
                for n, slot in zip(symbols, slots, strict=False)
            }
            shapes = [[sizes.get(n, n) for n in x.shape] for x in cases[run].block.inputs]
            self.ends.append(add_case(module, cases[run], shapes))
        module.main.set_outputs([y for _, outputs in self.ends for y in outputs])
        settings = {"TREMULA_DEVICE": self.setup.device, "TREMULA_CHECK_MEMORY": "1"}
        with mock.patch.dict(os.environ, settings, TREMULA_NUM_THREADS=str(self.setup.threads)):
            self.session = Session(module, call=call)

    def fits(self, choice):
        """Whether the newest variant serves it. If so, it has those sizes."""
        return bool(self.call(choice).find(self.session.number - 1))

    def run(self, choice):
        assert self.fits(choice)
        chosen, feeds = [cases[run] for cases, run in zip(self.graphs, choice, strict=True)], []
        for case, (inputs, _) in zip(chosen, self.ends, strict=True):
            feeds += [x for index, x in enumerate(case.feeds[0]) if index not in case.variables]
            feeds += case.cotangents or []
            for index in case.variables:
                self.session.write_variable(inputs[index], case.feeds[0][index])
        arrays = iter(run_between_guards(self.session, feeds))
        for case, (inputs, outputs) in zip(chosen, self.ends, strict=True):
            results = list(itertools.islice(arrays, len(outputs)))
            if case.cotangents is None:
                results += [self.session.read_variable(inputs[i]) for i in sorted(case.variables)]
            yield case, results

    def run_all(self, tally):
        """Gives the results of every case. Each variant runs all that its guards allow.

        The next is compiled for the first run that each graph has left.
        """
        left, found = [list(cases) for cases in self.graphs], {}
        first = [runs[0] for runs in left]
        while any(left):
            first = [runs[0] if runs else last for runs, last in zip(left, first, strict=True)]
            self.compile(first)
            served = [
                [run for run in runs if self.fits([*first[:i], run, *first[i + 1 :]])]
                for i, runs in enumerate(left)
            ]
            tally.update(runs=sum(map(len, served)), compiled=sum(map(bool, left)))
            for row in itertools.zip_longest(*served):
                choice = [
                    last if run is None else run for run, last in zip(row, first, strict=True)
                ]
                found = dict(self.run(choice)) | found
            assert all(runs[0] in done for runs, done in zip(left, served, strict=True) if runs)
            left = [
                [r for r in runs if r not in done] for runs, done in zip(left, served, strict=True)
            ]
        return found


def faults(graphs, setup, predictions, tally):
    try:
        results = Batch(graphs, setup).run_all(tally)
    except Error as error:
        seeds = [next(iter(cases.values())).seed for cases in graphs]
        alone = [faults([each], setup, {}, Counter()) for each in graphs if len(graphs) > 1]
        return list(itertools.chain(*alone)) or [f"seeds {seeds} with {setup}: {error}"]
    reports = {}
    for case, result in results.items():
        judge = value_fault if case.cotangents is None else gradient_fault
        if fault := judge(case, result, predictions.setdefault(case, [])):
            shapes = [x.shape for x in case.feeds[0]]
            reports[case.seed] = f"seed {case.seed} at {shapes} with {setup}: {fault}"
    return list(reports.values())


@np.errstate(all="ignore")
def check(seeds, backend="cpu", tally=None):
    """Gives a report of each failure. `tally` counts runs, and those that needed a variant."""
    graphs, predictions = list(filter(None, map(generate, seeds))), {}
    threads = int(np.random.default_rng(seeds[0]).choice([1, 1, 2, 3]))
    reports = []
    for device in dict.fromkeys(["reference", backend]):
        counts = Counter() if tally is None or device != backend else tally
        reports += faults(graphs, Setup(device, threads), predictions, counts)
    return reports
