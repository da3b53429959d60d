"""The names and meanings of expression ops are part of the stored format. Add a line for a new op; change none."""

import mpmath as mp
import numpy as np

import nonlin
from nonlin._definition.records import OPS

POINTS = [(0.625, 1.75, -0.375), (1.75, 0.5, 2.25), (2.375, -1.125, 0.75)]  # the first of each is positive


def sigmoid(u):
    return 1 / (1 + mp.exp(-u))


def mish(a):
    return a * mp.tanh(mp.log(1 + mp.exp(a)))


# Each takes the first few of a point's values.
FUNCTIONS = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "mod": lambda a, b: a - b * mp.floor(a / b),
    "neg": lambda a: -a,
    "abs": lambda a: abs(a),
    "fma": lambda a, b, c: a * b + c,
    "times": lambda a, b: a * b,
    "times_plus": lambda a, b, c: a * b + c,
    "floor": lambda a: mp.floor(a),
    "round": lambda a: mp.nint(a),
    "stored": lambda a: a,
    "wide": lambda a: a,
    "sqrt": lambda a: mp.sqrt(a),
    "root": lambda a, b: mp.sqrt(a * a + b),
    "pow": lambda a, b: a**b,
    "scaled_pow": lambda a, b, c: a * b**c if b > 0 else mp.nan,
    "exp": lambda a, u: a * mp.exp(u),
    "exp2": lambda a: 2**a,
    "expm1": lambda a, u: a * (mp.exp(u) - 1),
    "expm1_excess": lambda a: mp.exp(a) - 1 - a,
    "log": lambda a: mp.log(a),
    "log2": lambda a: mp.log(a, 2),
    "log10": lambda a: mp.log(a, 10),
    "log1p": lambda a: mp.log(1 + a),
    "gate": lambda a, u: a * sigmoid(u),
    "bell": lambda a, u: a * sigmoid(u) * sigmoid(-u),
    "softplus_excess": lambda a, u: a * mp.log(1 + mp.exp(-abs(u))),
    "tanh": lambda a: mp.tanh(a),
    "half_tanh": lambda a: mp.tanh(a / 2),
    "tanhshrink": lambda a: a - mp.tanh(a),
    "erf": lambda a: mp.erf(a),
    "erfc": lambda a: mp.erfc(a),
    "gaussian": lambda a, u: a * mp.exp(-u * u / 2),
    "normal_cdf": lambda a, u: a * mp.ncdf(u),
    "sin": lambda a: mp.sin(a),
    "cos": lambda a: mp.cos(a),
    "sin_squared": lambda a: mp.sin(a) ** 2,
    "atan": lambda a: mp.atan(a),
    "mish": mish,
    "mish_slope": lambda a: mp.diff(mish, a),
}

A, B, C = (("var", [], name) for name in "abc")
LIMIT, SQUARE, LESS = ("const", [], 1.75), ("mul", [A, A], None), ("lt", [A, B], None)
ERF = ("erf", [("mul", [("const", [], 0.25), A], None)], None)


def chosen(op, args, attr=None):
    return ("select", [(op, args, attr), A, C], None)


# A node as (op, arguments, attribute), with its value and its slope along a.
FORMS = [
    (("mul", [("const", [], {"fraction": (1, 3)}), A], None), lambda a, b, c: (a / 3, 1 / 3)),
    (chosen("lt", [A, LIMIT]), lambda a, b, c: (a, 1) if a < 1.75 else (c, 0)),
    (chosen("le", [A, LIMIT]), lambda a, b, c: (a, 1) if a <= 1.75 else (c, 0)),
    (chosen("eq", [A, LIMIT]), lambda a, b, c: (a, 1) if a == 1.75 else (c, 0)),
    (chosen("ne", [A, LIMIT]), lambda a, b, c: (a, 1) if a != 1.75 else (c, 0)),
    (chosen("signbit", [B]), lambda a, b, c: (a, 1) if b < 0 else (c, 0)),
    (chosen("truth", [], True), lambda a, b, c: (a, 1)),
    (chosen("not", [LESS]), lambda a, b, c: (c, 0) if a < b else (a, 1)),
    (chosen("and", [("lt", [C, A], None), ("lt", [B, A], None)]), lambda a, b, c: (a, 1) if c < a > b else (c, 0)),
    (chosen("or", [LESS, ("lt", [A, C], None)]), lambda a, b, c: (a, 1) if a < max(b, c) else (c, 0)),
    (("erfinv", [ERF], None), lambda a, b, c: (a / 4, 1 / 4)),
    (("erfinv_slope", [ERF], None), lambda a, b, c: [mp.sqrt(mp.pi) / 2 * mp.exp(a * a / 16) * k for k in (1, a / 8)]),
    (("ramp", [A, ("div", [A, B], None), B], None), lambda a, b, c: (b * mp.log(1 + mp.exp(a / b)), sigmoid(a / b))),
    (("stop", [SQUARE], None), lambda a, b, c: (a * a, 0)),
    (("surrogate", [B, SQUARE], None), lambda a, b, c: (b, 2 * a)),
    (("declared", [A, SQUARE, C], None), lambda a, b, c: (a, 1 + 2 * a * c)),
    (("when_narrow", [SQUARE, A], None), lambda a, b, c: (a * a, 2 * a)),
    (("from_output", [SQUARE, ("truth", [], True), A, C], None), lambda a, b, c: (a * a, 2 * a)),
    (("typed", [SQUARE], "float32"), lambda a, b, c: (a * a, 2 * a)),
]
IN_THE_SAMPLES = {"half", "uniform"}  # which test_stored_formulas.py runs

# For a of shape (2, 4, 3), b of shape (4,) and c of shape (3,). A node with its value.
WITH_SHAPES = [
    (("sum", [A], ((0, -1), None)), lambda a, b, c: a.sum((0, 2), keepdims=True)),
    (("amax", [A], ((1, "..."), None)), lambda a, b, c: a.max((1, 2), keepdims=True)),
    (("mul", [("count", [A], ((0, 2), None)), A], None), lambda a, b, c: 6 * a),
    (("sum", [A], ((1, "..."), 2)), lambda a, b, c: a.reshape(2, 2, 6).sum(2, keepdims=True).repeat(2, 1)),
    (("squeezed", [("sum", [A], ((1,), None))], (1,)), lambda a, b, c: a.sum(1)),
    (("mul", [("shaped", [C], ("c", ("...", 3), False)), A], None), lambda a, b, c: a * c),
    (("mul", [("per_channel", [B, A], "b"), A], None), lambda a, b, c: a * b[:, None]),
    (("plural", [A, ("count", [A], ((0,), None))], "a message"), lambda a, b, c: a),
    (("mul", [("unsqueezed", [B], (-1,)), A], None), lambda a, b, c: a * b[:, None]),
    (("broadcast", [C, A], None), lambda a, b, c: np.broadcast_to(c, a.shape)),
    (("drawn_like", [SQUARE, A], None), lambda a, b, c: a * a),
]


def table_of(roots):
    table = []

    def row(op, args, attr):
        table.append((op, tuple(row(*arg) for arg in args), attr))
        return len(table) - 1

    return table, [row(*root) for root in roots]


def loaded(nodes, rows, token):
    """From a record without the keys that format 2 gained later."""
    trace = {"selectors": ({"runtime": None},) * 3, "lengths": (), "vectors": (), "data": 3, "axes": (None,) * 3}
    trace |= {"nodes": nodes, "inputs": rows[:3], "outputs": rows[3:], "requirements": [], "draws": [], "tuple": True}
    parameters = [{"name": name, "kind": "POSITIONAL_OR_KEYWORD"} for name in "abc"]
    record = {"token": token, "function": {"name": "ops", "doc": None, "parameters": parameters, "parcel": {}}}
    record |= {"name": "ops", "inputs": 3, "save": None, "integers": False, "channelwise": (), "examples": {"dict": []}}
    return nonlin._unpickle(2, "activation", record | {"traces": [trace]})


def test_each_op_with_a_shape_means_what_it_did():
    f = loaded(*table_of([A, B, C, *(form for form, _ in WITH_SHAPES)]), b"shapes")
    args = np.sin(np.arange(24.0)).reshape(2, 4, 3), np.arange(4.0), np.arange(3.0)
    for found, (form, reference) in zip(f(*args), WITH_SHAPES, strict=True):
        np.testing.assert_allclose(found, reference(*args), rtol=1e-13, err_msg=str(form), strict=True)


def test_each_op_means_what_it_did():
    calls = [(op, [A, B, C][: f.__code__.co_argcount], None) for op, f in FUNCTIONS.items()]
    nodes, rows = table_of([A, B, C, *calls, *(form for form, _ in FORMS)])
    shaped, _ = table_of([form for form, _ in WITH_SHAPES])
    assert {op for op, _, _ in nodes + shaped} | IN_THE_SAMPLES == OPS
    f = loaded(nodes, rows, b"ops")

    def with_slope(g):
        def both(a, *others):
            rest = [*map(mp.mpf, others[: g.__code__.co_argcount - 1])]
            return g(mp.mpf(a), *rest), mp.diff(lambda a: g(a, *rest), a)

        return both

    references = [*map(with_slope, FUNCTIONS.values()), *(reference for _, reference in FORMS)]
    args = np.array(POINTS).T
    for row, reference, *got in zip(rows[3:], references, f(*args), f.derivative(*args, wrt="a"), strict=True):
        expected = np.array([reference(*point) for point in POINTS], float).T
        np.testing.assert_allclose(got, expected, rtol=1e-13, atol=1e-15, err_msg=str(nodes[row]))
