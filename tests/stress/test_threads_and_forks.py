"""Threads, forks, signals and exits. Each test has an interpreter of its own."""

import gc
import itertools
import os
import random
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.processes import isolated, linux_only, python, thread_count

import nonlin

pytestmark = linux_only
LARGE = np.arange(-(1 << 17), 1 << 17, dtype=np.float32)  # enough work for several threads
_constants = itertools.count(1)


def call(x=LARGE):
    assert np.array_equal(nonlin.relu(x), np.maximum(x, 0))


def compile_and_call():
    """A kernel that has never been compiled, and is garbage afterwards."""
    k = next(_constants)
    assert np.array_equal(nonlin.activation(lambda x: x + k)(LARGE), LARGE + k)


def at_once(*jobs):
    barrier = threading.Barrier(len(jobs))
    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(lambda job: (barrier.wait(), job()), jobs))


def in_a_child(job):
    if pid := os.fork():
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0
        return
    signal.alarm(60)
    try:
        job()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


@pytest.mark.parametrize("rounds", [3, pytest.param(40, marks=pytest.mark.long)])
@isolated
def test_many_threads_call_and_compile_at_once(rounds):
    """They start together, so they race for the first import, the runtime, the pool, a kernel and a walker."""
    sys.setswitchinterval(1e-5)
    nonlin.set_num_threads(4)

    def job():
        for k in range(rounds):
            call(LARGE[:: 2 + k])
            compile_and_call()
            for size in range(100):  # between them, more layouts than an op remembers
                call(LARGE[: random.randrange(len(LARGE) if size % 10 == 0 else 5000)])
            gc.collect(1)

    at_once(*[job] * 8)
    gc.collect()
    call(LARGE[::2])


@pytest.mark.parametrize("calls", [1500, pytest.param(40_000, marks=pytest.mark.long)])
@isolated
def test_workers_are_caught_at_every_stage_of_falling_asleep(calls):
    rng, out, expected = random.Random(0), np.empty_like(LARGE), np.maximum(LARGE, 0)
    for _ in range(calls):
        nonlin.set_num_threads(rng.randint(1, 5))
        out[::4096] = -1
        assert np.array_equal(nonlin.relu(LARGE, out=out)[::4096], expected[::4096])
        resume = time.perf_counter() + rng.uniform(0, 250e-6)
        while time.perf_counter() < resume:
            pass


@isolated
def test_idle_workers_use_no_time():
    nonlin.set_num_threads(4)
    call()
    time.sleep(0.3)
    start = time.process_time()
    time.sleep(0.5)
    assert thread_count() == 4 and time.process_time() - start < 0.05


@isolated
def test_a_system_that_refuses_threads():
    threading.stack_size(1 << 47)
    nonlin.set_num_threads(4)
    call()
    assert thread_count() == 1


def test_fork_during_the_very_first_call():
    """The other thread is then importing a front end."""
    code = """
        import os, signal, sys, threading, time
        import numpy as np, nonlin
        importing = threading.Event()

        def pause(event, arguments):
            if event == "import" and arguments[0] == "nonlin._backends.cpu.plan":
                importing.set()
                time.sleep(0.2)

        sys.addaudithook(pause)
        threading.Thread(target=nonlin.relu, args=[np.ones(3)]).start()
        assert importing.wait(30)
        if not (child := os.fork()):
            signal.alarm(30)
            os._exit(int(nonlin.relu(np.ones(3)).sum()) - 3)
        assert os.waitpid(child, 0)[1] == 0
    """
    python(code)


@pytest.mark.parametrize("forks", [6, pytest.param(60, marks=pytest.mark.long)])
@isolated
def test_fork_while_other_threads_call_and_compile(forks):
    """One of them uses llvmlite directly, as numba would."""
    from llvmlite import binding

    nonlin.set_num_threads(3)
    call()
    done = threading.Event()
    text = "".join(f"declare void @f{k}()\n" for k in range(5000))

    def repeat(job):
        def repeated():
            while not done.wait(0.002):
                job()

        return repeated

    def child():
        at_once(compile_and_call)  # from a thread that does not own the locks
        before = thread_count()
        call()
        assert 3 <= thread_count() <= before
        in_a_child(call)

    def fork():
        try:
            for _ in range(forks):
                in_a_child(child)
        finally:
            done.set()

    at_once(fork, *map(repeat, [call, compile_and_call, lambda: binding.parse_assembly(text)]))


class Activations:
    """A data set that calls nonlin in whichever process reads it."""

    def __len__(self):
        return 3

    def __getitem__(self, index):
        import torch

        threads = nonlin.get_num_threads()
        return threads, nonlin.relu(torch.from_numpy(LARGE) + index), nonlin.relu(LARGE + index)


@isolated
def test_dataloader_workers_under_fork_and_spawn():
    import torch

    torch.set_num_threads(2)
    nonlin.relu(torch.ones(600, 600) @ torch.ones(600, 600))
    for method, count in (("fork", 2), ("spawn", 1)):
        workers = {"num_workers": count, "multiprocessing_context": method, "timeout": 300}
        batches = list(torch.utils.data.DataLoader(Activations(), batch_size=None, **workers))
        assert [threads for threads, *_ in batches] == [1, 1, 1], method
        for index, (_, *results) in enumerate(batches):
            assert all(np.array_equal(each, np.maximum(LARGE + index, 0)) for each in results), method


def test_a_forked_child_never_calls_openmp():
    """libgomp would wait for its parent's threads. The first child imports nonlin only after the fork."""
    python("""
        import os, signal, torch
        torch.set_num_threads(2)
        x = torch.ones(1 << 20).exp()
        def call():
            import nonlin
            assert nonlin.relu(x).numpy().min() > 2
        for _ in range(2):
            if not (pid := os.fork()):
                signal.alarm(120)
                call()
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0
            before = len(os.listdir("/proc/self/task"))
            call()
            assert len(os.listdir("/proc/self/task")) == before, "the parent should use PyTorch's threads"
    """)


@pytest.mark.parametrize("interrupts", [60, pytest.param(1500, marks=pytest.mark.long)])
@isolated
def test_ctrl_c_at_any_point_of_calling_or_compiling(interrupts):
    nonlin.set_num_threads(3)
    call()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    rng = random.Random(0)
    for k in range(interrupts):
        try:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 0.01), 0.5)  # again, if a finalizer swallows it
            while True:
                (call, compile_and_call)[k % 2]()
        except KeyboardInterrupt:
            signal.setitimer(signal.ITIMER_REAL, 0)
    gc.collect()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(60)
    at_once(compile_and_call, call)


@isolated
def test_a_signal_during_a_compile_is_handled_after_it():
    from nonlin._backends.cpu import jit

    events, object_file = [], jit.object_file

    def interrupted(*args):
        signal.raise_signal(signal.SIGINT)
        code = object_file(*args)
        events.append("compiled")
        return code

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    call()
    jit.object_file = interrupted
    with pytest.raises(KeyboardInterrupt):
        compile_and_call()
    assert events == ["compiled"] and signal.getsignal(signal.SIGINT) is signal.default_int_handler


@isolated
def test_workers_do_not_take_a_signal_that_the_program_waits_for():
    nonlin.set_num_threads(3)
    call()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    os.kill(os.getpid(), signal.SIGUSR1)
    time.sleep(0.1)
    assert signal.sigtimedwait([signal.SIGUSR1], 10).si_signo == signal.SIGUSR1


@pytest.mark.parametrize(
    "ending",
    [
        "time.sleep(0.1)",
        "pass",
        "threading.Thread(target=forever, daemon=True).start(); time.sleep(0.05)",
        "threading.Thread(target=compile_forever, daemon=True).start(); time.sleep(0.1)",
        "atexit.register(nonlin.mish, x)",
    ],
    ids=["parked", "spinning", "running", "compiling", "from atexit"],
)
def test_exit_is_clean_whatever_the_workers_are_doing(ending):
    finished = python(f"""
        import atexit, itertools, threading, time, numpy as np, nonlin
        nonlin.set_num_threads(4)
        x = np.ones(1 << 21, np.float32)
        def forever():
            while True:
                nonlin.silu(x)
        def compile_forever():
            for k in itertools.count():
                nonlin.activation(lambda x: nonlin.mish(x + k))(x[:1])
        nonlin.silu(x)
        {ending}
    """)
    assert finished.stderr == ""
