"""The interpreter gives what Python gives, for each construct that it accepts."""

import types

import pytest

from nonlin.torch._patching import bytecode
from nonlin.torch._patching.interpreting import Interpreter


class Plain(Interpreter):
    """It notes what is live at each call of `mark`."""

    marks = ()

    def call(self, function, args, kwargs):
        self.marks += ({*self.live()} - {bytecode.NULL},) if function is mark else ()
        return function(*args, **kwargs)

    def attribute(self, owner, name):
        return getattr(owner, name)

    def method(self, owner, name):
        found = getattr(owner, name)
        return (found.__func__, owner) if isinstance(found, types.MethodType) else (found, bytecode.NULL)

    def truth(self, value):
        return bool(value)

    def result(self, function, *args, **kwargs):
        return self.run(self.frame(function, bytecode.decoded(function), args, kwargs))


def mark():
    pass


def arguments(a, b=2, /, c=3, *more, d=4, **others):
    return a, b, c, more, d, others


def operators(a, b):
    c = a
    c += b
    c *= 2
    return a + b, a - b, a * b, a / 7, a // 7, a % 7, a**2, -a, ~a, not a, a & b, a | b, a ^ b, c, a < b <= 5, a != b


def branches(a, b):
    if a is None or (b is not None and a > b):
        return "first" if b else "second"
    c = a and b
    return c or a, a in (1, 2), b not in [3], a is b, a is not b


def loops(a, b):
    total = 0
    for k in range(a):
        if k == b:
            break
        if k % 2:
            continue
        for first, second in [(k, 1), (2, k)]:
            total += first * second
    else:
        total -= 100
    while total > 3:
        total //= 2
    return total


def containers(a, b):
    first, second = b, a
    items = [a, b, *(1, 2, 3), a]
    return items[1:], items[::2], items[-1], {"a": first, "b": second}, {a: b}, (*items, b), f"{a!r} {b:>4} {a}"


def calls(a, b):
    more, named = (a, b), {"d": a}
    return arguments(a, d=b, e=1), arguments(*more), arguments(b, *more, **named, f=2), "-".join(["a", "b"]), max(a, b)


def raising(a, b):
    if a > b:
        raise ValueError(f"{a} is more than {b}")
    if a:
        c = 1
    return c


class Base:
    def scaled(self, a, b=1):
        return a * b


class Derived(Base):
    def scaled(self, a, b=1):
        return super().scaled(a, b=b) + Base().scaled(a)


def closure(c):
    return lambda a, b: a + b * c


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("args", [(0, 0), (1, 2), (5, 3), (6, 9), (None, 1), (2, None)])
@pytest.mark.parametrize("function", [arguments, operators, branches, loops, containers, calls, raising, closure(3)])
def test_a_function_gives_the_same(function, args):
    assert isinstance(bytecode.decoded(function), bytecode.Code)
    assert outcome(Plain().result, function, *args) == outcome(function, *args)


def test_keywords_and_super():
    assert Plain().result(arguments, 1, 5, 6, 7, d=8, a=9) == (1, 5, 6, (7,), 8, {"a": 9})
    assert Plain().result(Derived.scaled, Derived(), 2, b=3) == 8
    assert Plain().frame(operators, bytecode.decoded(operators), (1,), {}) is None


def test_only_what_may_be_read_is_live():
    def function(a, b, c):
        mark()
        a = b + "!"
        for _ in "x":
            mark()
            b = c
        return a

    (plain := Plain()).result(function, "a", "b", "c")
    assert [{each for each in live if isinstance(each, str)} for live in plain.marks] == [{"b", "c"}, {"b!", "c"}]


def guarded(a):
    try:
        return 1 / a
    except ZeroDivisionError:
        return 0


def storing(a):
    a.b = 1


def yielding(a):
    yield a


@pytest.mark.parametrize("function", [guarded, storing, yielding, lambda a: locals(), lambda a: lambda: a])
def test_all_else_is_refused(function):
    assert isinstance(bytecode.decoded(function), str)
