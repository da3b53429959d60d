"""Forward-mode differentiation. Every rule is written in differentiable primitives, so any order follows.

A tangent that is zero on a flat piece has the form select(flat, 0, live). Products keep that form, so that no
infinite or NaN factor, the incoming gradient included, can reach a flat piece.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce

from nonlin._ir import primitives as p
from nonlin._ir import ramps
from nonlin._ir.expr import FALSE, ONE, TRUE, ZERO, Expr, Real, apply, real, select
from nonlin._ir.reductions import SHAPE_AWARE
from nonlin._ir.walk import INPUTS, evaluated_arguments, inputs_of, length, rebuild, substitute, topological, transform

MAX_DERIVATIVE = 30_000  # operations; the first derivative of the largest formula has about 6,000
MAX_ORDER = 1000


def split_flat(expr: Expr, depth: int = 16) -> tuple[Expr, Expr]:
    """(where `expr` is a literal zero, its value elsewhere), looking through `depth` nested selects."""
    if expr.op == "const" and expr.attr == 0:
        return TRUE, ZERO
    if expr.op != "select" or not depth:
        return FALSE, expr
    test = expr.args[0]
    (flat_a, a), (flat_b, b) = (split_flat(arm, depth - 1) for arm in expr.args[1:])
    return select(test, flat_a, flat_b), b if flat_a is TRUE else a if flat_b is TRUE else select(test, a, b)


def _linear(f: Callable[[Expr], Expr], tangent: Expr) -> Expr:
    flat, live = split_flat(tangent)
    return ZERO if flat is TRUE else select(flat, ZERO, f(live))


def product(a: Real, b: Real) -> Expr:
    (flat_a, live_a), (flat_b, live_b) = split_flat(real(a)), split_flat(real(b))
    flat = flat_a | flat_b
    for slope, other in ((live_a, live_b), (live_b, live_a)):
        if slope.op == "times" and slope.args[1].op == "const":  # a slope that may be 0 still wins over infinity
            return select(flat, ZERO, apply("times", slope.args[0], slope.args[1] * other))
    return select(flat, ZERO, live_a * live_b)


def cleared(value: Expr, where: Expr) -> Expr:
    """0 where `value` would be, but for an infinity or a NaN in it. Its derivatives need not be 0 there."""
    return value if where is FALSE else p.surrogate(select(where, 0, value), value)


def total(*terms: Expr) -> Expr:
    return reduce(_add, terms, ZERO)


def _add(a: Expr, b: Expr) -> Expr:
    (flat_a, live_a), (flat_b, live_b) = split_flat(a), split_flat(b)
    if flat_a is TRUE or flat_b is TRUE:
        return b if flat_a is TRUE else a
    if flat_a is not flat_b:
        return select(flat_a & flat_b, ZERO, a + b)
    if live_a.op == live_b.op and live_a.op in p.SCALED and live_a.args[1] is live_b.args[1]:
        # Add the factors, not the products: one rounding fewer ahead of any cancellation.
        return select(flat_a, ZERO, apply(live_a.op, live_a.args[0] + live_b.args[0], live_a.args[1]))
    return select(flat_a, ZERO, live_a + live_b)


def _minus(tangent: Expr) -> Expr:
    return _linear(Expr.__neg__, tangent)


def _over(tangent: Expr, divisor: Expr) -> Expr:
    return _linear(lambda live: live / divisor, tangent)


def _scaled(primitive: Callable[[Expr, Expr], Expr], factor: Expr, u: Expr) -> Expr:
    return _linear(lambda live: primitive(live, u), factor)


def _times(k: Expr, tangent: Expr) -> Expr:
    return _linear(lambda live: apply("times", k, live), tangent)


def _vanishing(y: Expr, tangent: Expr) -> Expr:
    """y·tangent for a quotient y, which is 0 where its divisor, and with it the tangent, has overflowed."""
    return product(y, tangent) if split_flat(tangent)[1].op == "const" else _times(y, tangent)


def _sign(x: Expr) -> Expr:
    return select(x > 0, 1, select(x < 0, -1, p.stop(x)))


def _gate(y: Expr, a: Expr, u: Expr, da: Expr, du: Expr) -> Expr:
    terms = total(_scaled(p.gate, da, u), _scaled(p.bell, product(a, du), u))
    if da is ZERO or du is ZERO:
        return terms
    # Factored, σ(u)·(a′ + a·u′·σ(−u)) is the more accurate value; the sum has the more accurate derivatives.
    factored = _scaled(p.gate, total(da, _scaled(p.gate, product(a, du), -u)), u)
    return _linear(lambda live: p.surrogate(live, terms), factored)


def _tanh_squared(x: Expr, shrunk: Expr) -> Expr:
    """Squaring tanh would double its error. Near 0, x − (x − tanh x) has almost none."""
    return p.surrogate(select(abs(x) < 1, (x - shrunk) ** 2, 1 - p.bell(4, 2 * abs(x))), apply("tanh", x) ** 2)


def _power(a: Expr, x: Expr, n: Expr, da: Expr, dx: Expr, dn: Expr) -> Expr:
    """The tangent of a·xⁿ."""

    def term(factor: Expr, exponent: Expr) -> Expr:
        return _linear(lambda live: p.power(live, x, exponent), factor)

    along_n = product(_times(a, apply("log", x)), dn)
    return total(term(da, n), term(product(product(a, n), dx), n - 1), term(along_n, n))


_ERF_SLOPE = 2 / p.SQRT_PI
_NORMAL_PEAK = 1 / (p.SQRT2 * p.SQRT_PI)

# Each rule takes the node, its arguments, then their tangents.
_RULES: dict[str, Callable[..., Expr]] = {
    "add":          lambda y, a, b, da, db: total(da, db),
    "sub":          lambda y, a, b, da, db: total(da, _minus(db)),
    "mul":          lambda y, a, b, da, db: total(product(da, b), product(a, db)),
    "times":        lambda y, k, x, dk, dx: total(product(dk, x), _times(k, dx)),
    "times_plus":   lambda y, k, x, c, dk, dx, dc: total(product(dk, x), _times(k, dx), dc),
    "fma":          lambda y, a, b, c, da, db, dc: total(product(da, b), product(a, db), dc),
    "div":          lambda y, a, b, da, db: _over(total(da, _minus(_vanishing(y, db))), b),
    "neg":          lambda y, x, dx: _minus(dx),
    "abs":          lambda y, x, dx: product(_sign(x), dx),
    "floor":        lambda y, x, dx: ZERO,
    "round":        lambda y, x, dx: ZERO,
    "stored":       lambda y, x, dx: dx,
    "wide":         lambda y, x, dx: dx,
    "sqrt":         lambda y, x, dx: _over(dx, 2 * y),
    "root":         lambda y, x, b, dx, db: total(product(x / y, dx), _over(db, 2 * y)),
    "pow":          lambda y, x, n, dx, dn: _power(ONE, x, n, ZERO, dx, dn),
    "scaled_pow":   lambda y, *arguments: _power(*arguments),
    "mod":          lambda y, a, b, da, db: total(da, product(-(a // b), db)),
    "log":          lambda y, x, dx: _over(dx, x),
    "log2":         lambda y, x, dx: _over(product(1 / p.LN2, dx), x),
    "log10":        lambda y, x, dx: _over(product(1 / p.LN10, dx), x),
    "log1p":        lambda y, x, dx: product(dx, 1 / (1 + x)),
    "tanh":         lambda y, x, dx: _scaled(p.bell, product(4, dx), 2 * x),
    "half_tanh":    lambda y, u, du: _scaled(p.bell, product(2, du), u),
    "tanhshrink":   lambda y, x, dx: product(_tanh_squared(x, y), dx),
    "expm1_excess": lambda y, x, dx: _scaled(p.expm1, dx, x),
    "erf":          lambda y, x, dx: _scaled(p.exp, product(_ERF_SLOPE, dx), -apply("wide", x * x)),
    "erfc":         lambda y, x, dx: _scaled(p.exp, product(-_ERF_SLOPE, dx), -apply("wide", x * x)),
    "erfinv":       lambda y, x, dx: product(apply("erfinv_slope", x), dx),
    "erfinv_slope": lambda y, x, dx: product(2 * apply("erfinv", x) * y * y, dx),
    "mish":         lambda y, x, dx: product(apply("mish_slope", x), dx),
    "mish_slope":   lambda y, x, dx: product(ramps.mish_curvature(x), dx),
    "ramp":         lambda y, x, z, w, dx, dz, dw: total(product(p.gate(1, z), dx), product(ramps.entropy(z), dw)),
    "sin":          lambda y, x, dx: product(apply("cos", x), dx),
    "cos":          lambda y, x, dx: product(-apply("sin", x), dx),
    "sin_squared":  lambda y, x, dx: product(apply("sin", 2 * x), dx),
    "atan":         lambda y, x, dx: _over(dx, p.fma(x, x, 1)),
    "exp":          lambda y, a, u, da, du: _scaled(p.exp, total(da, product(a, du)), u),
    "exp2":         lambda y, x, dx: _scaled(p.exp, product(p.LN2, dx), apply("wide", p.LN2 * x)),
    "expm1":        lambda y, a, u, da, du: total(_scaled(p.expm1, da, u), _scaled(p.exp, product(a, du), u)),
    "gate":         _gate,
    "bell":         lambda y, a, u, da, du: _scaled(p.bell, total(da, product(product(a, du), -p.half_tanh(u))), u),
    "gaussian":     lambda y, a, u, da, du: _scaled(p.gaussian, total(da, product(product(a, du), -u)), u),
    "normal_cdf":   lambda y, a, u, da, du: total(_scaled(p.normal_cdf, da, u),
                                                  _scaled(p.gaussian, product(product(_NORMAL_PEAK, du), a), u)),
    "softplus_excess": lambda y, a, u, da, du: total(_scaled(p.softplus_excess, da, u),
                                                     _scaled(p.gate, product(product(a, du), -_sign(u)), -abs(u))),
}  # fmt: skip
DIFFERENTIABLE = frozenset(_RULES)


def differentiated_arguments(expr: Expr) -> Sequence[Expr]:
    match expr.op:
        case "select" | "surrogate":
            return expr.args[1:]
        case "declared":
            return (expr.args[0], *expr.args[1::2])
        case "from_output" | "when_narrow":
            return expr.args[:1]
    return () if expr.op in INPUTS or expr.op in ("stop", "count") else expr.args


def derivative(root: Expr, wrt: Expr, order: int = 1, held: Iterable[Expr] = ()) -> Expr:
    """∂root/∂wrt, element by element. Any reduction on the way has to be `wrt` itself, or be `held` constant."""
    if order > MAX_ORDER:
        raise ValueError(f"a derivative's order is at most {MAX_ORDER:,}, got {order}")
    known = dict.fromkeys(held, ZERO) | {wrt: ONE}  # a derivative consists mostly of the nodes of the one before

    def tangent(expr: Expr, tangents: list[Expr]) -> Expr:
        if all(each is ZERO for each in tangents):
            return ZERO
        match expr.op:
            case "select":
                return select(expr.args[0], *tangents)
            case "surrogate" | "from_output" | "when_narrow" | "typed":
                return tangents[0]
            case "declared":
                return total(tangents[0], *map(product, expr.args[2::2], tangents[1:]))
        return _RULES[expr.op](expr, *expr.args, *tangents)

    for left in reversed(range(order)):
        for expr in topological([root], lambda expr: () if expr in known else differentiated_arguments(expr)):
            if expr not in known:
                known[expr] = tangent(expr, [known[arg] for arg in differentiated_arguments(expr)])
        root = known[root]
        if (not left or len(known) > MAX_DERIVATIVE) and length([root]) > MAX_DERIVATIVE:
            raise ValueError(
                f"a derivative has at most {MAX_DERIVATIVE:,} operations, and this one has more: "
                "take a lower order, or split the formula into several activations"
            )
    return root


def with_shared_exponentials(slopes: Sequence[Expr]) -> list[Expr]:
    """A tanh that stands beside its own derivative comes from that one's exponential, and needs none of its own.

    Not so for a narrow result, whose rough polynomials would keep 1 + tanh from reaching 0.
    """

    def visit(expr: Expr, args: list[Expr]) -> Expr:
        own = rebuild(expr, args)
        return apply("when_narrow", p.half_tanh(2 * args[0]), own) if expr in shared else own

    order = topological(slopes, evaluated_arguments)
    doubled = {expr.args[1] for expr in order if expr.op == "bell"}
    shared = {expr for expr in order if expr.op == "tanh" and 2 * expr.args[0] in doubled}
    return transform(slopes, visit) if shared else [*slopes]


def declare(value: Expr, slopes: Sequence[tuple[Expr, Expr]]) -> Expr:
    """`value` with the given (u, slope along u), and with its own derivative along each input that no u involves."""
    covered = set(inputs_of(u for u, _ in slopes))

    def within(expr: Expr) -> Sequence[Expr]:
        return () if expr.op in SHAPE_AWARE else evaluated_arguments(expr)

    ends = [expr for expr in topological([value], within) if expr.op in INPUTS or expr.op in SHAPE_AWARE]
    held = {each: p.stop(each) for each in covered}
    rest = [
        (substitute([each], held)[0], derivative(value, each, held=ends))
        for each in ends
        if not covered.issuperset(inputs_of([each]))
    ]
    return p.sloped(value, *slopes, *rest)


def flattened_by(slope: Expr, parameters: Sequence[Expr]) -> Expr:
    """The condition under which a parameter that is 0 makes a flat piece of `slope`, as in leaky_relu(x, 0)."""
    flat = {parameter: parameter == 0 for parameter in parameters}
    for expr in topological([slope]):
        args = [flat[arg] for arg in expr.args]
        if expr.op in ("mul", "times"):
            flat[expr] = args[0] | args[1]
        elif expr.op in ("add", "sub"):
            flat[expr] = args[0] & args[1]
        elif expr.op in p.SCALED or expr.op in ("neg", "div", "stop", "declared", "surrogate", "when_narrow"):
            flat[expr] = args[0]
        elif expr.op == "select":
            flat[expr] = select(expr.args[0], args[1], args[2])
        else:
            flat.setdefault(expr, FALSE)
    return flat[slope]
