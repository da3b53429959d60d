"""Nothing that the author of a definition wrote as a name or a string reaches LLVM's or Triton's source."""

import numpy as np
import pytest

import nonlin
from nonlin import math as m
from nonlin._backends.cpu import jit
from nonlin._backends.gpu.listing import typical_launch
from nonlin._definition.formula import RUNTIME
from nonlin._kernels.dtypes import FLOAT32
from nonlin._kernels.op import vjp

TEXTS = [
    'a "quoted" name\n}\n; second line',
    "it's {braces} %s \\ \0 #\r'''",
    "活性化 σ",
    "kernel",
    "<lambda>",
    "a::b.c",
]
ARGUMENTS = [("p0", "p1"), ("tl", "torch"), ("arg0", "v1"), ("g", "y"), ("σ", "α"), ("self", "op"), ("float", "type")]


def definition(text, x, beta):
    def body(x, beta, mode):
        m.require(beta > 0, text)
        return m.sigmoid(beta * x) if mode == text else x

    function = eval(f"lambda {x}, {beta}, mode: body({x}, {beta}, mode)", {"body": body})
    function.__name__ = function.__qualname__ = function.__doc__ = text
    return nonlin.activation(function)


def sources(f, text, monkeypatch):
    """All the source that a value and a summed gradient take, and their results."""
    texts, compile_ = [], jit.Code
    with monkeypatch.context() as patched:
        patched.setattr(jit, "Code", lambda source: texts.append(source) or compile_(source))
        x = np.linspace(-1, 1, 9, dtype=np.float32)
        results = f(x, 2.0, text).tolist(), f.grad(x, x, 2.0, text, wrt=f._formula.names[1]).tolist()
    op = f._formula.variant((RUNTIME, RUNTIME, text)).op
    return texts, [typical_launch(each, FLOAT32, (1,)).source.text for each in (op, vjp(op, (0, 1)))], results


@pytest.mark.parametrize(("text", "arguments"), list(zip([*TEXTS, "plain"], ARGUMENTS, strict=True)), ids=range(7))
def test_the_source_is_that_of_a_plainly_named_twin(text, arguments, monkeypatch):
    sources(definition("warm", "x", "beta"), "warm", monkeypatch)  # the runtime and walkers are compiled only once
    expected = sources(definition("twin", "x", "beta"), "twin", monkeypatch)
    assert expected[0]
    assert sources(definition(text, *arguments), text, monkeypatch) == expected


@pytest.mark.parametrize(("text", "arguments"), list(zip([*TEXTS, "plain"], ARGUMENTS, strict=True)), ids=range(7))
def test_such_a_definition_works_on_tensors(text, arguments):
    """The second call takes a generated shortcut."""
    import torch

    f = definition(text, *arguments)
    for _ in range(2):
        x = torch.linspace(-1, 1, 9, requires_grad=True)
        y = f(x, **{arguments[1]: 2.0, "mode": text})
        torch.testing.assert_close(y, torch.sigmoid(2 * x))
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y * (1 - y))
