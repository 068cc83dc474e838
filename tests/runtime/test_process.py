"""Sessions among threads, signals and forks, and over a long life."""

import gc
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from harness import assert_close, random, step
from training.driver import Regression, op, variable
from tremula import Code, Error
from tremula._ir import Module
from tremula._session import Session
from tremula._step import Group, Method, Optimizer, Step

X, W = random(128, 256), random(256, 256)


def product():
    module = Module()
    x = module.main.add_input(X.shape, X.dtype)
    module.main.set_outputs([op("MatMul", x, module.main.add_constant(W))])
    return Session(module)


def check_product(session):
    assert_close(step(session, X)[0], X @ W, atol=1e-4)


def counting(iterations, replicas=1, stops=False):
    """Each iteration adds its input to two variables."""
    module = Module()
    x = module.main.add_input((), np.int64, "x")
    counters = [variable(module, np.zeros(size, np.int64)) for size in (1, 5000)]
    op("Add", counters[0], x, in_place=True)
    if stops:
        module.main.add_op("Abort", [op("Greater", x, module.main.add_constant(1))], outputs=0)
    op("Add", counters[1], x, in_place=True)
    whole = Step(module, [], iterations=iterations, replicas=replicas)
    session = Session(whole.module, replicas=replicas)

    def counts():
        ids = [whole.variable(each) for each in counters]
        return {int(session.read_variable(v, r)[-1]) for v in ids for r in range(replicas)}

    return session, counts


def test_threads_share_sessions(monkeypatch):
    monkeypatch.setenv("TREMULA_NUM_THREADS", "3")
    with ThreadPoolExecutor(4) as pool:
        sessions = list(pool.map(lambda _: product(), range(2)))
        list(pool.map(check_product, sessions * 20))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_run_a_session(monkeypatch):
    monkeypatch.setenv("TREMULA_NUM_THREADS", "3")
    session = product()
    check_product(session)
    child = multiprocessing.get_context("fork").Process(target=check_product, args=(session,))
    child.start()
    child.join()
    assert child.exitcode == 0
    check_product(session)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("replicas", [1, 2])
def test_ctrl_c_stops_between_steps(device, replicas):
    """The timer is a Python thread, so it also shows that the run releases the GIL."""
    session, counts = counting(2**31 - 1, replicas)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        session.run((np.ones(replicas, np.int64),))
    signal.signal(signal.SIGINT, before)
    (count,) = counts()
    assert count > 0


def test_an_aborted_run_changes_no_variable(device):
    session, counts = counting(3, stops=True)
    session.run((np.array([1, 1, 1]),))
    with pytest.raises(Error) as caught:
        session.run((np.array([1, 1, 2]),))
    assert (caught.value.code, counts()) == (Code.ABORTED, {3})
    session.run((np.array([1, 1, 1]),))
    assert counts() == {6}


def adam(model):
    return Optimizer(Method.ADAM, [Group(model.weights, {"learning_rate": 0.01})])


def test_a_floating_point_exception_changes_no_weight(device):
    model = Regression()
    train = model.train(adam(model), iterations=2, check=True)
    before = [train.read(w) for w in model.weights]
    with pytest.raises(Error) as caught:
        train(x=np.stack([random(4, 3), random(4, 3) * 1e30]))
    assert caught.value.code == Code.FLOATING_POINT
    for w, value in zip(model.weights, before, strict=True):
        np.testing.assert_array_equal(train.read(w), value)


def usage():
    """Resident bytes, mappings and open files."""
    gc.collect()
    own = Path("/proc/self")
    resident = int((own / "statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    maps = (own / "maps").read_text().count("\n")
    return np.array([resident, maps, len(os.listdir(own / "fd"))])


def growth(action, times):
    for _ in range(times // 10):
        action()
    before = usage()
    for _ in range(times):
        action()
    return usage() - before


def training_steps():
    model = Regression()
    session, x = model.train(adam(model)).session, random(4, 3)
    return growth(lambda: session.run((x,)), 100_000)


def sessions():
    return growth(lambda: step(product(), X), 1000)


@pytest.mark.parametrize("life", [training_steps, sessions])
def test_memory_is_flat(life):
    """In a new process: a heap that other tests have left holes in would hide a leak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert all(pool.submit(life).result() <= [2**20, 20, 0])
