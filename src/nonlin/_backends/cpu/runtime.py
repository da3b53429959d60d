"""The native runtime: splits a call into tasks, hands them to threads, and sets each thread's floating-point mode.

`launch(step, threads, team, values)` runs a chain of steps. All but `threads` are arrays of words:

    step    function, elements, elements a task, tasks, geometry, whether threads pay, the next step or 0, slots, then
            (position among the values, offset) for each slot
    team    the addresses of GOMP_parallel and omp_get_thread_num; or the address of a pool, then 0

Tasks do not depend on the number of threads. Each thread starts at its own share, which keeps data in the cache of the
core that had it, and then takes whatever is still unclaimed.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from nonlin._backends.cpu.target import Target
from nonlin._backends.cpu.writer import WORD, Function, Module, Value, Word

ARITY = 6  # of a step's function: slots, start, stop, geometry, task, thread. `kernel` says what a kernel takes.
MAX_TASKS = 256
MAX_SLOTS = 200
_THREADED, _NEXT, _SLOT_COUNT, _SOURCES = range(5, 9)  # the later words of a step

# A pool is words too: a header, then the workers.
POOL_HEADER = WORKER_WORDS = 16  # keeps each on cache lines of its own
SIZE, BUSY, ACQUIRE, RELEASE, YIELD = range(5)  # the header; the last three are addresses of functions
STATE, LOCK, POOL, FUNCTION, ARGUMENT, NUMBER = range(6)  # a worker
IDLE, PARKED, POSTED, RUNNING = range(4)  # its states
_SPINS = 4000  # about 100 µs: long enough to catch the next call of a loop, short enough to leave the core to others

_STEP, _SLOTS, _THREADS, _TEAM, _CLAIMS = range(5)  # the words of a job


def _atomic_load(f: Function, address: Word) -> Word:
    return f.word(f"load atomic i64, {f.pointer(address)} acquire, align 8")


def _exchange(f: Function, address: Word, value: int) -> Word:
    return f.word(f"atomicrmw xchg {f.pointer(address)}, i64 {value} acq_rel")


def _replace(f: Function, address: Word, old: int, new: int) -> Value:
    """Whether the word held `old`, and now holds `new`."""
    pair = f.emit("{i64, i1}", f"cmpxchg {f.pointer(address)}, i64 {old}, i64 {new} acq_rel acquire")
    return f.emit("i1", f"extractvalue {pair}, 1")


def _pause(f: Function) -> None:
    if f.module.target.is_x86:
        f.intrinsic("void", "x86.sse2.pause")
    else:
        f.intrinsic("void", "aarch64.isb", Value("i32", "15"))


@contextmanager
def _ieee_mode(f: Function) -> Iterator[None]:
    """Round to nearest, keep subnormals and trap nothing, whatever the caller has set."""
    if f.module.target.is_x86:
        scratch = f.allocate("i32")

        def write(mode: Word | int) -> None:
            f.do(f"store {f.emit('i32', f'trunc i64 {mode} to i32')}, {scratch}")
            f.intrinsic("void", "x86.sse.ldmxcsr", scratch)

        f.intrinsic("void", "x86.sse.stmxcsr", scratch)
        saved, standard = f.word(f"zext {f.emit('i32', f'load i32, {scratch}')} to i64"), 0x1F80
        unusual = (saved & ~0x3F).differs(standard)  # the low bits are sticky exception flags
    else:

        def write(mode: Word | int) -> None:
            f.intrinsic("void", "aarch64.set.fpcr", Value("i64", str(mode)))

        saved, standard = Word(f, f.intrinsic("i64", "aarch64.get.fpcr").name), 0
        unusual = saved.differs(standard)
    with f.when(unusual):
        write(standard)
    yield
    with f.when(unusual):
        write(saved)


def _work(module: Module) -> Function:
    """work(job, thread): run tasks until none is left."""
    f = module.function("work", 2)
    job, thread = f.args
    step, threads = job[_STEP], job[_THREADS]
    function, elements, chunk, tasks, geometry = (step[k] for k in range(5))
    first, turn = thread * tasks // threads, f.variable(0)
    with _ieee_mode(f), f.steps(turn, tasks), f.block() as taken:
        task = (first + turn) % tasks
        with f.when(threads > 1):
            claim = job + (task + _CLAIMS) * WORD
            f.leave_if(_atomic_load(f, claim).differs(0), taken)
            f.leave_if(_exchange(f, claim, 1).differs(0), taken)
        start = task * chunk
        f.call(function, job[_SLOTS], start, (start + chunk).at_most(elements), geometry, task, thread)
    return f


def _openmp_member(module: Module, work: Function) -> Function:
    f = module.function("openmp_member", 1)
    (job,) = f.args
    number = f.emit("i32", f"call i32 {f.pointer(job[_TEAM][1]).name}()")
    f.call(f.address_of(work), job, f.word(f"zext {number} to i64"))
    return f


def _serve(module: Module) -> None:
    """serve(worker): the life of a pool's thread. It spins for a while after each job, then sleeps on its lock."""
    f = module.function("serve", 1)
    (worker,) = f.args
    state, spins = worker + STATE * WORD, f.variable(0)
    with f.loop(lambda: Value("i1", "true")):
        with f.when(_atomic_load(f, state).equals(POSTED)), f.when(_replace(f, state, POSTED, RUNNING)):
            f.call(worker[FUNCTION], worker[ARGUMENT], worker[NUMBER])
            _exchange(f, state, IDLE)
            spins.set(0)
        _pause(f)
        spins.add(1)
        with f.when(spins > _SPINS), f.when(_replace(f, state, IDLE, PARKED)):
            f.call(worker[POOL][ACQUIRE], worker[LOCK], 1)
            spins.set(0)


def _run_on_pool(f: Function, pool: Word, work: Word, job: Word, threads: Word) -> None:
    """The caller starts at once, and does not wait for a worker that has yet to wake up."""
    busy = pool + BUSY * WORD
    with f.block() as done:
        with f.when(_exchange(f, busy, 1).differs(0)):  # another caller has the workers
            f.call(work, job, 0)
            f.jump(done)
        helpers = (threads - 1).at_most(pool[SIZE])
        with f.steps(k := f.variable(0), helpers):
            worker = pool + (k * WORKER_WORDS + POOL_HEADER) * WORD
            worker[FUNCTION], worker[ARGUMENT] = work, job
            with f.when(_exchange(f, worker + STATE * WORD, POSTED).equals(PARKED)):
                f.call(pool[RELEASE], worker[LOCK])
        f.call(work, job, 0)
        with f.steps(k := f.variable(0), helpers):
            state = pool + (k * WORKER_WORDS + POOL_HEADER + STATE) * WORD
            _replace(f, state, POSTED, IDLE)
            spins = f.variable(0)
            with f.loop(lambda: _atomic_load(f, state).equals(RUNNING)):
                _pause(f)
                spins.add(1)
                with f.when(spins > _SPINS):  # the worker may be waiting for this very core
                    f.call(pool[YIELD])
        _exchange(f, busy, 0)


def _launch(module: Module, work: Function, openmp_member: Function) -> None:
    f = module.function("launch", 4)
    first, threads, team, values = f.args
    slots, job, step = f.buffer(MAX_SLOTS * WORD), f.buffer((_CLAIMS + MAX_TASKS) * WORD), f.variable(first)
    with f.loop(lambda: step.differs(0)):
        with f.steps(k := f.variable(0), step[_SLOT_COUNT]):
            slots[k] = values[step[k * 2 + _SOURCES]] + step[k * 2 + _SOURCES + 1]
        job[_STEP], job[_SLOTS], job[_THREADS], job[_TEAM] = step, slots, 1, team
        with f.block() as done:
            with f.when(threads * step[_THREADED] <= 1):
                f.call(f.address_of(work), job, 0)
                f.jump(done)
            job[_THREADS] = threads
            with f.steps(k := f.variable(0), step[3]):
                job[k + _CLAIMS] = 0
            with f.when(team[1].equals(0)):
                _run_on_pool(f, team[0], f.address_of(work), job, threads)
                f.jump(done)
            f.call(team[0], f.address_of(openmp_member), job, threads, 0)
        step.set(step[_NEXT])


def runtime_text(target: Target) -> str:
    module = Module(target)
    work = _work(module)
    _launch(module, work, _openmp_member(module, work))
    _serve(module)
    return module.text()
