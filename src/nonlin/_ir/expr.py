"""The one node class. Nodes are interned, so equal expressions are the same object and sharing is free."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias
from weakref import WeakValueDictionary

from nonlin._ir.folding import Number as Number
from nonlin._ir.folding import folded
from nonlin._ir.foreign import operations
from nonlin._ir.mistakes import FormulaError as FormulaError
from nonlin._ir.mistakes import Symbolic
from nonlin._locks import ForkSafeLock

COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
CONDITIONS = COMPARISONS | {"and", "or", "not", "signbit", "truth", "flag"}

_interned: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()
_intern_lock = ForkSafeLock()

BOOLEAN = "boolean"  # marks the comparison with 0 through which an argument serves as a condition


class Tracer(Protocol):
    """What expressions need of the formula that is being traced."""

    number: Callable[[Any], float | None]  # that of a tensor which the formula has made itself

    def step(self) -> None:
        """Called for each node that is asked for."""

    def entries(self, vector: Expr) -> Sequence[Expr]:
        """Those along the first axis of an argument, or of an expression of one argument."""

    def covering(self, result: Expr, operands: Sequence[Any]) -> Expr:
        """See the function of this name."""


TRACE: ContextVar[Tracer | None] = ContextVar("trace", default=None)


class Expr(Symbolic):
    """A real number or a condition in a formula. Python's operators build larger expressions."""

    __slots__ = ("__weakref__", "args", "attr", "op")
    op: str
    args: tuple[Expr, ...]
    attr: Any

    @property
    def is_condition(self) -> bool:
        return self.op in CONDITIONS

    def __add__(self, other: Real) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: Real) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Real) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Real) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Real) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: Real) -> Expr:
        return apply("mul", other, self)

    def __truediv__(self, other: Real) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Real) -> Expr:
        return apply("div", other, self)

    def __floordiv__(self, other: Real) -> Expr:
        return floor_quotient(self, other)

    def __rfloordiv__(self, other: Real) -> Expr:
        return floor_quotient(other, self)

    def __mod__(self, other: Real) -> Expr:
        return apply("mod", self, other)

    def __rmod__(self, other: Real) -> Expr:
        return real(other) % self

    def __pow__(self, other: Real) -> Expr:
        return power(self, other)

    def __rpow__(self, other: Real) -> Expr:
        return power(other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __pos__(self) -> Expr:
        return real(self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __lt__(self, other: Real) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Real) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Real) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Real) -> Expr:
        return apply("le", other, self)

    def __eq__(self, other: Real) -> Expr:  # type: ignore[override]
        return NotImplemented if isinstance(other, str | None) else apply("eq", self, other)

    def __ne__(self, other: Real) -> Expr:  # type: ignore[override]
        return NotImplemented if isinstance(other, str | None) else apply("ne", self, other)

    def __and__(self, other: Expr | bool) -> Expr:
        return covering(apply("and", self, other), self) if is_boolean(other) else apply("and", self, other)

    def __or__(self, other: Expr | bool) -> Expr:
        return covering(apply("or", self, other), self) if is_boolean(other) else apply("or", self, other)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __getitem__(self, index: Any) -> Any:
        each = index if isinstance(index, tuple) else (index,)
        if not isinstance(index, slice) and all(map(_is_whole_axes, each)) and sum(k is ... for k in each) < 2:
            return operations("axes").indexed(self, each)
        if not isinstance(index, slice | numbers.Integral) or is_boolean(index):
            raise FormulaError(
                "an argument takes a whole number as an index, along its first axis, as in c[0], or None for a "
                "new axis; slice an array before the call, and write m.where(x > 0, a, b) for a mask"
            )
        return _entries(self)[index if isinstance(index, slice) else int(index)]

    def __len__(self) -> int:
        return len(_entries(self))

    def __iter__(self) -> Iterator[Expr]:
        return iter(_entries(self))

    __rand__ = __and__
    __ror__ = __or__
    __hash__ = object.__hash__

    def __xor__(self, other: Expr | bool) -> Expr:
        return (self | other) & ~(self & other)

    __rxor__ = __xor__

    @classmethod
    def _foreign_call(cls, library: str, function: Any, args: Any, kwargs: Any) -> Any:
        calls = operations("calls")
        return (calls.torch_call if library == "PyTorch" else calls.numpy_call)(function, args, kwargs)

    if not TYPE_CHECKING:  # it would hide every misspelling from a type checker

        def __getattr__(self, name: str) -> Any:
            """The methods of a tensor or an array."""
            if name.startswith("_"):
                return object.__getattribute__(self, name)
            return operations("calls").attribute(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_table, (_table(self),)

    def __repr__(self) -> str:
        return f"<Expr {self.op}>" if self.args else f"<Expr {self.attr}>"


Real: TypeAlias = Expr | float | Fraction


def _is_whole_axes(index: Any) -> bool:
    is_colon = isinstance(index, slice) and index.start is None and index.stop is None and index.step is None
    return is_colon or index is None or index is ...


def covering(result: Expr, *operands: Any) -> Expr:
    """An element-wise result has the shape of all its operands, even those that a simplification has dropped."""
    return result if (trace := TRACE.get()) is None else trace.covering(result, operands)


def _entries(vector: Expr) -> Sequence[Expr]:
    if (trace := TRACE.get()) is None:
        raise FormulaError("an expression has entries only inside a formula under @nonlin.activation")
    return trace.entries(vector)


def node(op: str, args: tuple[Expr, ...] = (), attr: Any = None) -> Expr:
    """The interned node, as given. Floats are keyed by their bits, since 0.0 == -0.0 and NaN != NaN."""
    if (trace := TRACE.get()) is not None:
        trace.step()
    key = (op, attr.hex() if isinstance(attr, float) else attr, *map(id, args))
    with _intern_lock:
        found = _interned.get(key)
        if found is None:
            found = _interned[key] = Expr()
            found.op, found.args, found.attr = op, args, attr
        return found


def _table(root: Expr) -> list[tuple[str, tuple[int, ...], Any]]:
    """Each node after its arguments, which it names by row. Pickle itself would recurse as deep as the formula."""
    rows: dict[Expr, int] = {}
    stack = [root]
    while stack:
        if waiting := [arg for arg in stack[-1].args if arg not in rows]:
            stack += waiting
        else:
            rows.setdefault(stack.pop(), len(rows))
    return [(expr.op, tuple(rows[arg] for arg in expr.args), expr.attr) for expr in rows]


def _from_table(table: list[tuple[str, tuple[int, ...], Any]]) -> Expr:
    nodes: list[Expr] = []
    for op, rows, attr in table:
        nodes.append(node(op, tuple(nodes[row] for row in rows), attr))
    return nodes[-1]


def const(value: Number) -> Expr:
    """A constant. One that no float holds stays a Fraction until the compute type is known."""
    if not isinstance(value, Fraction):
        return node("const", attr=float(value))
    if value and not 1e-320 < abs(value) < 1e308:
        return const((math.inf if abs(value) > 2**1024 - 2**971 else float(abs(value))) * (1 if value > 0 else -1))
    exact_as_float = float(value) == value or value.denominator.bit_length() > 2048
    return node("const", attr=float(value) if exact_as_float else value)


def variable(name: str) -> Expr:
    return node("var", attr=name)


def entry(vector: Expr, index: int) -> Expr:
    """The variable for one entry of a coefficient vector."""
    return variable(f"{vector.attr}[#{index}]")


def label(leaf: Expr) -> str:
    """What people call an input. Brackets in its name keep it apart from others, and only an entry's are shown."""
    return re.sub(r"\[[^#][^]]*]|#", "", str(leaf.attr))


def flag(name: str) -> Expr:
    """An input that is a condition: one bit of a mask."""
    return node("flag", attr=name)


ZERO, ONE, MINUS_ONE = const(0), const(1), const(-1)
TRUE, FALSE = node("truth", attr=True), node("truth", attr=False)


def real(value: Any) -> Expr:
    """`value` as a real expression. A condition counts as 1 or 0."""
    if isinstance(value, Expr):
        return select(value, ONE, ZERO) if value.is_condition else value
    if isinstance(value, numbers.Integral) and 2**53 < abs(int(value)) < 2**64:  # for integer data
        return const(Fraction(int(value)))
    if isinstance(value, numbers.Real):
        return const(value if isinstance(value, Fraction) else float(value))
    if is_boolean(value):
        return ONE if value else ZERO
    if isinstance(value, Symbolic):
        raise FormulaError(
            "a formula cannot capture a graph node, nor can a declaration take one: "
            "write the formula under @nonlin.activation, and pass the node to that"
        )
    kind = type(value).__name__
    if (trace := TRACE.get()) is None:
        raise FormulaError(
            f"nonlin.math takes a formula's arguments, graph nodes and numbers, got {kind}: "
            "write the formula under @nonlin.activation, and call that on the array"
        )
    if (number := trace.number(value)) is not None:
        return const(number)
    if hasattr(value, "shape") or isinstance(value, list | tuple):
        raise FormulaError(
            f"a formula cannot capture an array, got {kind}: make it an argument, as in def f(x, weight), "
            "and pass it in the call"
        )
    raise FormulaError(f"a formula works on its arguments and on Python numbers, got {kind}")


def is_boolean(value: Any) -> bool:
    """NumPy's is in no abstract class."""
    return type(value).__name__ in ("bool", "bool_")


def condition(value: Any) -> Expr:
    """`value` as a condition. An argument may be one, and then it has to be a boolean array."""
    if is_boolean(value):
        return TRUE if value else FALSE
    if isinstance(value, Expr) and value.is_condition:
        return value
    if isinstance(value, Expr):
        match value.op, value.args:
            case "var", _:
                return node("ne", (value, ZERO), BOOLEAN)
            case "select", (test, a, b) if a is ONE and b is ZERO:
                return test
            case "select", (test, a, b) if a is ZERO and b is ONE:
                return ~test
            case "mul" | "add", (a, b):  # as PyTorch and NumPy mean them for booleans
                return condition(a) & condition(b) if value.op == "mul" else condition(a) | condition(b)
            case "surrogate", (a, b) if b is ZERO:
                return condition(a)
            case "broadcast" | "unsqueezed", (a, *models):
                return node(value.op, (real(condition(a)), *models), value.attr) != 0
    raise FormulaError("expected a condition such as x > 0; & and | bind tighter than >, so write (x > 0) & (x < 1)")


def apply(op: str, *operands: Any, attr: Any = None) -> Expr:
    """The node for `op`, after those simplifications that are exact for every input, NaN and ±inf included."""
    if op == "select":
        return select(*operands)
    if op in ("and", "or", "not"):
        return _logic(op, *map(condition, operands))
    args = tuple(map(real, operands))
    simpler = _fold(op, args) if all(arg.op == "const" for arg in args) else None
    if simpler is None:
        simpler = _identity(op, args)
    return node(op, args, attr) if simpler is None else simpler


def select(test: Any, if_true: Any, if_false: Any) -> Expr:
    test = condition(test)
    if test.op == "not":
        return select(test.args[0], if_false, if_true)
    if all(isinstance(arm, Expr) and arm.is_condition for arm in (if_true, if_false)):
        return _select_condition(test, if_true, if_false)
    a, b = real(if_true), real(if_false)
    if a.op == "select" and a.args[0] is test:
        a = a.args[1]
    if b.op == "select" and b.args[0] is test:
        b = b.args[2]
    if test is TRUE or a is b:
        return a
    return b if test is FALSE else node("select", (test, a, b))


def floor_quotient(a: Real, b: Real) -> Expr:
    """a // b, from the remainder, since a / b may round up to a whole number."""
    a, b = real(a), real(b)
    rest = a % b  # which is infinite only where b is, and a has the other sign
    whole = select(abs(rest) == math.inf, -1, apply("round", (a - rest) / b))
    return apply("surrogate", select(b == 0, a / b, select(whole == 0, 0 * (a / b), whole)), 0)


def power(base: Real, exponent: Real) -> Expr:
    """As C's pow. Small whole exponents become products, each of which may cost half an ULP, and ½ a root."""
    base, exponent = real(base), real(exponent)
    n = exponent.attr
    if exponent.op == "const" and n == 0.5:
        return apply("sqrt", select(base == -math.inf, math.inf, base + 0))  # the sum takes the sign off a zero
    if exponent.op != "const" or not -4 <= n <= 8 or n != int(n):
        return apply("pow", base, exponent)
    if n < 0:
        return power(1 / base, -n)
    if n < 2:
        return base if n else covering(ONE, base)
    root: Expr = base ** (n // 2)
    return root * root * base if n % 2 else root * root


def _fold(op: str, args: tuple[Expr, ...]) -> Expr | None:
    if (value := folded(op, [arg.attr for arg in args])) is None:
        return None
    return condition(value) if op in COMPARISONS else const(value)


def _identity(op: str, args: tuple[Expr, ...]) -> Expr | None:
    a, b = args[0], args[-1]
    match op:
        case "neg" if a.op == "neg":
            return a.args[0]
        case "abs" if a.op in ("neg", "abs"):
            return abs(a.args[0])
        case "signbit" if a.op in ("neg", "abs"):
            return ~apply("signbit", a.args[0]) if a.op == "neg" else FALSE
        case "ne" if b is ZERO and a.op == "select" and a.args[1] is ONE and a.args[2] is ZERO:
            return a.args[0]
        case "sub" if b is ZERO:
            return a
        case "mul" if b.op == "const" and a.op != "const":
            return b * a
        case "mul" if a is ONE or a is MINUS_ONE:
            return b if a is ONE else -b
        case "div" if b.op == "const" and 2.0**-64 <= abs(b.attr) <= 2.0**64 and _is_power_of_two(b.attr):
            return 1 / b * a
    return None


def _is_power_of_two(value: Number) -> bool:
    return isinstance(value, float) and abs(math.frexp(value)[0]) == 0.5


def _logic(op: str, *args: Expr) -> Expr:
    a, b = args[0], args[-1]
    if op == "not":
        if a.op == "truth":
            return condition(not a.attr)
        return a.args[0] if a.op == "not" else node(op, args)
    neutral, decisive = (TRUE, FALSE) if op == "and" else (FALSE, TRUE)
    if a is decisive or b is neutral or a is b:
        return a
    return b if b is decisive or a is neutral else node(op, args)


def _select_condition(test: Expr, a: Expr, b: Expr) -> Expr:
    if a is b:
        return a
    if a is TRUE or b is TRUE:
        return test | b if a is TRUE else ~test | a
    return (test & a) | (~test & b)
