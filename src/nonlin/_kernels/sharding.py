"""Whether an op with a frame can run on parts of one of its loops, each part by itself."""

from nonlin._ir.expr import ZERO, Expr
from nonlin._ir.reductions import FOLDS
from nonlin._ir.walk import ANNOTATIONS, evaluated_arguments, topological
from nonlin._kernels.frames import span_of
from nonlin._kernels.op import Op, derived

_PRODUCTS = ("mul", "times")


def _crossing(op: Op, loop: int) -> dict[Expr, bool]:
    """The values that need all of the loop, each with whether it is the sum of what the parts would give."""
    found: dict[Expr, bool] = {}

    def adds_up(*terms: Expr) -> bool:
        return all(term is ZERO or found.get(term, False) for term in terms)

    for expr in topological(op.outputs, evaluated_arguments):
        args = evaluated_arguments(expr)
        crossing = [arg for arg in args if arg in found]
        if (expr.op in FOLDS or expr.op == "loop_count") and loop in expr.attr:
            found[expr] = expr.op != "loop_max" and not crossing
        elif not crossing:
            continue
        elif expr.op in ("add", "sub", "neg", "loop_sum", "join", *ANNOTATIONS):
            found[expr] = adds_up(*args)
        elif expr.op in (*_PRODUCTS, "fma", "times_plus", "div"):
            factors = [arg for arg in args[:2] if arg in found]
            is_linear = len(factors) == 1 and (expr.op != "div" or args[0] in found)
            found[expr] = is_linear and adds_up(*factors, *args[2:])
        elif expr.op == "select":
            found[expr] = adds_up(*args[1:]) and (args[0] not in found or _clears_a_product(expr))
        else:
            found[expr] = False
    return found


def _clears_a_product(choice: Expr) -> bool:
    """Whether it is 0 where a factor is, as a gradient's sums are written so that 0·NaN does not reach them."""
    test, cleared, product = choice.args
    factors = topological([product], lambda expr: expr.args if expr.op in (*_PRODUCTS, "neg") else ())
    return cleared is ZERO and test.op == "eq" and any({*test.args} == {factor, ZERO} for factor in factors)


@derived
def summed_outputs(op: Op, loop: int) -> frozenset[int] | None:
    """The gradients that are sums of the parts' results. None if any other output needs all of the loop."""
    assert op.frame is not None
    found = _crossing(op, loop)
    summed = frozenset(index for index, output in enumerate(op.outputs) if output in found)
    spans = (span_of(op.frame.outputs[index]) for index in summed)
    is_valid = all(found[op.outputs[index]] and op.like[index] is not None for index in summed)
    return summed if is_valid and not any(loop in span for span in spans) else None


def is_independent(op: Op, loop: int) -> bool:
    return summed_outputs(op, loop) == frozenset()
