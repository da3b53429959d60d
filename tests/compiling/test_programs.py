"""Random programs give with the backend what they give without it."""

from functools import partial

import pytest
import torch
from support.compiling import Spy, kernels_run
from support.observing import after_writes, allowed_writes, assert_as_accurate, observed
from support.programs import program_of

# A gradient may be a sum of hundreds of terms that cancel, where eager's own error can be small by luck.
_EPS = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 2**-20, torch.float64: 2**-44}


def _runs(function, arguments):
    try:
        observed(function, *arguments)
    except (RuntimeError, ValueError):  # at another size, or for want of a second derivative
        return False
    return True


def _compare(program, backend):
    """The compiled function, or None if there is nothing to compare it with."""
    torch.compiler.reset()
    eager, exact, eps = program.function(), program.function(is_exact=True), _EPS[program.coarsest]
    compiled = torch.compile(program.function(), backend=backend, dynamic=program.dynamic)
    for batch in (3, 5) if program.dynamic else (3,):
        arguments = partial(program.arguments, batch)
        if not (_runs(eager, arguments()) and _runs(exact, arguments(True))):
            return None
        (facts, ours), (expected, theirs) = observed(compiled, *arguments()), observed(eager, *arguments())
        for name, fact in facts.items():
            assert fact == expected[name], f"{name}: {fact} for {expected[name]}"
        assert_as_accurate(ours, theirs, observed(exact, *arguments(True))[1], eps)
    places = allowed_writes(exact, partial(arguments, True), allowed_writes(eager, arguments))
    ours, theirs = after_writes(compiled, *arguments(), places), after_writes(eager, *arguments(), places)
    assert_as_accurate(ours, theirs, after_writes(exact, *arguments(True), places), eps)
    return compiled


def check(program):
    """Whether it ran a kernel of the backend's. A fault that Dynamo has with any backend does not count."""
    try:
        compiled = _compare(program, spy := Spy(recompute=program.recompute))
    except (AssertionError, RuntimeError):
        try:
            _compare(program, "eager")
        except (AssertionError, RuntimeError):
            return False
        raise
    return bool(compiled) and not {*spy.fused}.isdisjoint(kernels_run(compiled, *program.arguments()[1])[1])


@pytest.mark.parametrize(
    "seeds", [range(6), *(pytest.param(range(k, k + 50), marks=pytest.mark.long) for k in range(6, 606, 50))], ids=str
)
def test_random_programs(seeds, any_size):
    fused = 0
    for seed in seeds:
        program = program_of(seed)
        try:
            fused += check(program)
        except Exception as error:
            error.add_note(f"seed {seed}\n{program}")
            raise
    assert fused >= len(seeds) / 2
