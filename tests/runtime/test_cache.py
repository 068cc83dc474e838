"""A broken kernel cache or compiler ends in a right result or a clear error."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import numpy as np
from harness import run
from tremula._ir import Module

module = Module()
x = module.main.add_input((100,), np.float32)
module.main.set_outputs(module.main.add_op("Mul", [x, x]).outputs)
print(run(module, np.arange(100, dtype=np.float32))[0].sum())
"""
RIGHT = f"{float(sum(i * i for i in range(100)))}\n"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "a 'cache' */\né"
    monkeypatch.setenv("TREMULA_CACHE_DIR", str(folder))
    monkeypatch.setenv("TREMULA_DEVICE", "cpu")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    return folder / "kernels-2"


def start(*launcher, program=PROGRAM, **env):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [*launcher, sys.executable, "-c", program], env=os.environ | env, **pipes
    )


def run(*launcher, **options):
    return start(*launcher, **options).communicate()


def compiler(folder, script):
    path = folder / "compiler"
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


def test_a_second_process_compiles_nothing(cache, tmp_path):
    log = tmp_path / "calls"
    counting = compiler(tmp_path, f'echo >> {shlex.quote(str(log))}; exec cc "$@"')
    assert [run(CC=counting) for _ in range(2)] == [(RIGHT, "")] * 2
    assert log.read_text() == "\n"
    assert cache.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:3000],
        lambda data: data[:4200] + bytes([data[4200] ^ 1]) + data[4201:],
    ],
)
def test_a_damaged_entry_is_replaced(cache, damage):
    run()
    (entry,) = cache.glob("*.so")
    whole = entry.read_bytes()
    assert damage(whole) != whole
    entry.write_bytes(damage(whole))
    assert run() == (RIGHT, "")
    assert len(entry.read_bytes()) == len(whole)


@pytest.mark.parametrize("folder", ["/proc/tremula", "/dev/full"])
def test_a_cache_that_cannot_be_made_is_done_without(cache, folder):
    assert run(TREMULA_CACHE_DIR=folder) == (RIGHT, "")


def test_an_entry_that_cannot_be_saved_leaves_nothing_behind(cache):
    run()
    (entry,) = cache.glob("*.so")
    entry.unlink()
    entry.mkdir()
    assert run() == (RIGHT, "")
    assert sorted(path.suffix for path in cache.iterdir()) == [".kernel", ".so"]


def test_a_cache_that_others_can_write_is_not_used(cache):
    cache.mkdir(parents=True)
    cache.chmod(0o777)
    assert run() == (RIGHT, "")
    assert not list(cache.iterdir())


def test_processes_fill_it_at_once(cache):
    assert [each.communicate() for each in [start() for _ in range(3)]] == [(RIGHT, "")] * 3
    assert sorted(path.suffix for path in cache.iterdir()) == [".kernel", ".so"]


def test_with_no_compiler_the_cache_is_used_first(cache):
    assert run(CC="no-such-compiler") == (RIGHT, "")
    assert not list(cache.iterdir())
    run(CC="")
    (library,) = cache.glob("*.so")
    os.utime(library, (0, 0))
    assert run(CC="no-such-compiler") == (RIGHT, "")
    assert library.stat().st_mtime > 0


@pytest.mark.parametrize("script", ["echo No space left >&2; exit 1", "kill -9 $$", "true"])
def test_a_failing_compiler_is_named(cache, tmp_path, script):
    path = compiler(tmp_path, script)
    _, errors = run(CC=path)
    assert f"Error: the C compiler '{path}' did not build the kernels" in errors
    assert ("No space left" in errors) == ("echo" in script)


def test_an_entry_may_be_truncated_while_its_code_is_in_use(cache):
    run()
    (entry,) = cache.glob("*.so")
    truncating = f"""
from harness import step
from tremula._session import Session
def run(module, x):
    session = Session(module)
    open({str(entry)!r}, "wb").close()
    return step(session, x)
"""
    assert run(program=PROGRAM.replace("from harness import run", truncating)) == (RIGHT, "")


def test_folders_may_be_mounted_noexec(cache, tmp_path):
    """The mount is in a namespace of the test's own. A second run shows that the cache works."""
    folder, log = tmp_path / "noexec", tmp_path / "calls"
    folder.mkdir()
    mounting = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o noexec none "$0" && "$@" && "$@"']
    if subprocess.run([*mounting, folder, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a mount namespace")
    counting = compiler(tmp_path, f'echo >> {shlex.quote(str(log))}; exec cc "$@"')
    folders = {"TMPDIR": str(folder), "TREMULA_CACHE_DIR": str(folder)}
    assert run(*mounting, folder, CC=counting, **folders) == (RIGHT * 2, "")
    assert log.read_text() == "\n"


MANY = """
import sys
import numpy as np
from harness import run
from tremula._ir import Module

module = Module()
lengths = [int(word) for word in sys.argv[1:]]
inputs = [module.main.add_input((n,), np.float32) for n in lengths]
module.main.set_outputs([module.main.add_op("Exp", [x]).outputs[0] for x in inputs])
print(sum(y.sum() for y in run(module, *(np.zeros(n, np.float32) for n in lengths))))
"""


def run_many(*lengths, **env):
    command = [sys.executable, "-c", MANY, *map(str, lengths)]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"{float(sum(lengths))}\n", "")


def test_a_kernel_is_found_whatever_it_was_built_with(cache, tmp_path):
    log = tmp_path / "calls"
    counting = compiler(tmp_path, f'echo >> {shlex.quote(str(log))}; exec cc "$@"')
    run_many(300, 400, CC=counting)
    run_many(500, 600, CC=counting)
    run_many(400, 500, CC=counting)
    assert log.read_text() == "\n\n"


def test_what_was_used_longest_ago_makes_room(cache):
    run_many(300)
    run_many(400)
    oldest = set(cache.iterdir())
    run_many(500)
    used = set(cache.iterdir()) - oldest
    for path in oldest:
        os.utime(path, (0, 0))
    limit = sum(max(path.stat().st_blocks * 512, path.stat().st_size) for path in cache.iterdir())
    run_many(600, TREMULA_CACHE_MIB=str(limit / 2**20))
    left = set(cache.iterdir())
    assert used <= left
    assert len(oldest & left) < len(oldest)
    assert sum(path.stat().st_size for path in left) <= limit
