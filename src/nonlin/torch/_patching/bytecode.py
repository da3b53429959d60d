"""A function's bytecode as a few kinds of step. A function with any instruction that is not listed here is refused."""

from __future__ import annotations

import dis
import inspect
import operator
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple, NoReturn

NULL = object()  # on the stack beside a function that takes no self
_NEWEST = (3, 14)  # a later Python may give an instruction another meaning
_RESUMED = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_LOOKING_AT_FRAMES = {"locals", "vars", "globals", "dir", "eval", "exec", "breakpoint", "set_trace", "currentframe"}


class Step(NamedTuple):
    kind: str
    detail: Any = None  # for a jump, the position of the step that it goes to
    taken: int = 0  # values, off the stack


class Code(NamedTuple):
    steps: list[Step]
    lines: list[int | None]
    live: list[frozenset[str]]  # for each step, the variables whose values it or a later one may read
    numbers: list[set[tuple[float, ...]]]  # for each step, the first few choices of floats that it was called with
    names: tuple[str, ...]  # of the parameters
    binder: CodeType  # of a function with those parameters, which returns their values


class Refused(Exception):
    """Its text goes on from "it has"."""


def throw(error: BaseException) -> NoReturn:
    raise error


def packed(*items: Any) -> tuple[Any, ...]:
    return items


def listed(*items: Any) -> list[Any]:
    return [*items]


def mapping(*items: Any) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))


def _unpacked(values: Any, count: int) -> tuple[Any, ...]:
    if len(found := tuple(values)) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(found)}")
    return found


def _extended(items: list[Any], more: Any) -> list[Any]:
    return [*items, *more]


def _merged(keywords: dict[str, Any], more: Any) -> dict[str, Any]:
    return dict(**keywords, **more)


def _joined(*parts: str) -> str:
    return "".join(parts)


HELPERS = frozenset({throw, packed, listed, mapping, _unpacked, _extended, _merged, _joined})
_OPERATORS = {
    "+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow", "@": "matmul",
    "&": "and", "|": "or", "^": "xor", "[]": "getitem", "<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt",
    ">=": "ge",
}  # fmt: skip
_OPERATORS |= {f"{sign}=": f"i{name}" for sign, name in _OPERATORS.items() if f"{sign}=" not in _OPERATORS}
_IDLE = {"RESUME", "NOP", "COPY_FREE_VARS", "NOT_TAKEN", "KW_NAMES"}
_JUMPS = {"branch", "unless", "jump", "next", "if_none", "unless_none"}
_BUILDERS = {"BUILD_TUPLE": packed, "BUILD_LIST": listed, "BUILD_SLICE": slice, "BUILD_STRING": _joined}
_NULL, _TRUTH, _NOT = Step("constant", NULL), Step("truth"), Step("apply", operator.not_, 1)
_FIXED = {
    "PUSH_NULL": [_NULL],
    "POP_TOP": [Step("pop")],
    "GET_ITER": [Step("apply", iter, 1)],
    "END_FOR": [Step("pop")] * (2 if sys.version_info[:2] == (3, 12) else 1),
    "POP_ITER": [Step("pop")],
    "RETURN_VALUE": [Step("return")],
    "TO_BOOL": [_TRUTH],
    "UNARY_NOT": [_TRUTH, _NOT],
    "UNARY_NEGATIVE": [Step("apply", operator.neg, 1)],
    "UNARY_INVERT": [Step("apply", operator.invert, 1)],
    "BINARY_SUBSCR": [Step("apply", operator.getitem, 2)],
    "BINARY_SLICE": [Step("apply", slice, 2), Step("apply", operator.getitem, 2)],
    "LIST_TO_TUPLE": [Step("apply", tuple, 1)],
    "FORMAT_SIMPLE": [Step("apply", format, 1)],
    "FORMAT_WITH_SPEC": [Step("apply", format, 2)],
    "LOAD_ASSERTION_ERROR": [Step("constant", AssertionError)],
}
_CONSTRUCTS = {
    "MAKE_|CLOSURE": "a comprehension or an inner function",
    "STORE|DELETE": "an assignment to an attribute, an item or a global",
    "IMPORT": "an import",
}


def _lowered(each: dis.Instruction, keywords: tuple[str, ...]) -> list[Step]:
    """A jump still has the offset that it goes to."""
    name, number, value = each.opname.replace("_BORROW", ""), each.arg or 0, each.argval
    match name := re.sub("_FORWARD|_BACKWARD", "", name):
        case _ if name in _IDLE or name in _FIXED:
            return _FIXED.get(name, [])
        case _ if name in _BUILDERS:
            return [Step("apply", _BUILDERS[name], number)]
        case "LOAD_CONST" | "LOAD_SMALL_INT" | "RETURN_CONST":
            return [Step("constant", value), *[Step("return")] * (name == "RETURN_CONST")]
        case "LOAD_COMMON_CONSTANT" if not number:
            return _FIXED["LOAD_ASSERTION_ERROR"]
        case "LOAD_FAST" | "LOAD_FAST_CHECK" | "STORE_FAST" | "LOAD_DEREF":
            return [Step("free" if name == "LOAD_DEREF" else name.partition("_")[0].lower(), value)]
        case "LOAD_FAST_LOAD_FAST" | "STORE_FAST_LOAD_FAST" | "STORE_FAST_STORE_FAST":
            return [*map(Step, name.lower().split("_")[::2], value)]
        case "LOAD_GLOBAL":
            return [Step("global", value), *[_NULL] * (number & 1)][:: 1 if sys.version_info >= (3, 13) else -1]
        case "LOAD_ATTR" | "LOAD_METHOD":
            is_method = name == "LOAD_METHOD" or (sys.version_info >= (3, 12) and number & 1)
            return [Step("method" if is_method else "attribute", value)]
        case "LOAD_SUPER_ATTR":
            return [Step("call", (), 3), Step("attribute", value), *[_NULL] * (number & 1)]
        case "CALL" | "CALL_KW":
            return [*[Step("pop")] * (name == "CALL_KW"), Step("call", keywords, number + 2)]
        case "CALL_FUNCTION_EX":
            return [*[_NULL] * (sys.version_info < (3, 14) and not number & 1), Step("spread", None, 4)]
        case "BINARY_OP" | "COMPARE_OP" if (sign := each.argrepr.removeprefix("bool(").rstrip(")")) in _OPERATORS:
            function = getattr(operator, f"__{_OPERATORS[sign]}__")
            return [Step("apply", function, 2), *[_TRUTH] * (sign != each.argrepr)]
        case "IS_OP":
            return [Step("apply", operator.is_, 2), *[_NOT] * number]
        case "CONTAINS_OP":
            return [Step("swap", 2), Step("apply", operator.contains, 2), *[_NOT] * number]
        case "COPY" | "SWAP":
            return [Step(name.lower(), number)]
        case "BUILD_MAP":
            return [Step("apply", mapping, 2 * number)]
        case "BUILD_CONST_KEY_MAP":
            return [Step("apply", lambda *items: dict(zip(items[-1], items, strict=False)), number + 1)]
        case "LIST_EXTEND" | "LIST_APPEND" | "DICT_MERGE" if number == 1:
            grown = Step("apply", _merged if name == "DICT_MERGE" else _extended, 2)
            return [*[Step("apply", packed, 1)] * (name == "LIST_APPEND"), grown]
        case "CALL_INTRINSIC_1" if each.argrepr == "INTRINSIC_LIST_TO_TUPLE":
            return _FIXED["LIST_TO_TUPLE"]
        case "UNPACK_SEQUENCE":
            return [Step("constant", number), Step("apply", _unpacked, 2), Step("unpack", number)]
        case "FORMAT_VALUE" if not number & 3 or not number & 4:
            return [*[Step("apply", value[0], 1)] * bool(value[0]), Step("apply", format, 1 + value[1])]
        case "CONVERT_VALUE":
            return [Step("apply", value, 1)]
        case "RAISE_VARARGS" if number == 1:
            return [Step("apply", throw, 1), Step("return")]
        case "JUMP":
            return [Step("jump", value)]
        case "FOR_ITER":  # at its end it leaves the iterator and the item for END_FOR, if there is one
            return [Step("next", value, 2 if sys.version_info < (3, 12) else 0)]
        case "POP_JUMP_IF_TRUE" | "POP_JUMP_IF_FALSE":
            return [Step("branch" if name.endswith("TRUE") else "unless", value)]
        case "POP_JUMP_IF_NONE" | "POP_JUMP_IF_NOT_NONE":
            return [Step("unless_none" if "NOT" in name else "if_none", value)]
        case "JUMP_IF_TRUE_OR_POP" | "JUMP_IF_FALSE_OR_POP":
            return [Step("copy", 1), Step("branch" if "TRUE" in name else "unless", value), Step("pop")]
    known = (what for words, what in _CONSTRUCTS.items() if any(word in name for word in words.split("|")))
    raise Refused(next(known, f"the instruction {each.opname}"))


def _steps(code: CodeType) -> Iterator[tuple[dis.Instruction, list[Step]]]:
    if sys.version_info[:2] > _NEWEST or sys.implementation.name != "cpython":
        raise Refused("the bytecode of a Python that nonlin does not know")
    if code.co_exceptiontable or code.co_flags & _RESUMED:
        raise Refused("a with, a try, a yield or a comprehension")
    if names := {*code.co_names} & {"_getframe", *_LOOKING_AT_FRAMES}:
        raise Refused(f"a call of {min(names)}")
    instructions = [each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "PRECALL")]
    for before, each in zip([instructions[0], *instructions], instructions, strict=False):
        has_keywords = before.opname == "KW_NAMES" or each.opname == "CALL_KW"
        yield each, _lowered(each, code.co_consts[before.arg or 0] if has_keywords else ())


def _binder(code: CodeType) -> tuple[tuple[str, ...], CodeType]:
    count, last = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
    has_more, has_keywords = (bool(code.co_flags & flag) for flag in (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS))
    names = code.co_varnames[: last + has_more + has_keywords]
    parameters = [*names[:count]]
    parameters[code.co_posonlyargcount : code.co_posonlyargcount] = ["/"] * bool(code.co_posonlyargcount)
    parameters += [f"*{names[last]}"] if has_more else ["*"] * (last > count)
    parameters += [*names[count:last], *[f"**{name}" for name in names[last + has_more :]]]
    module = compile(f"lambda {', '.join(parameters)}: [{', '.join(names)}]", "<parameters>", "eval")
    return names, next(each for each in module.co_consts if isinstance(each, CodeType))


def _liveness(steps: list[Step]) -> list[frozenset[str]]:
    live, before = [frozenset[str]()] * (len(steps) + 1), None
    while before != live:
        before = [*live]
        for k, (kind, detail, _) in reversed([*enumerate(steps)]):
            live[k] = frozenset() if kind in ("return", "jump") else live[k + 1]
            live[k] |= live[detail] if kind in _JUMPS else {detail} if kind == "load" else set()
            live[k] -= {detail} if kind == "store" else set()
    return live


def _decoded(code: CodeType) -> Code:
    steps, lines, starts = list[Step](), list[int | None](), dict[int, int]()
    for each, lowered in _steps(code):
        starts[each.offset] = len(steps)
        steps += lowered
        lines += [each.positions and each.positions.lineno] * len(lowered)
    for k, step in enumerate(steps):
        if step.kind in _JUMPS:
            steps[k] = step._replace(detail=starts[min(offset for offset in starts if offset >= step.detail)])
    live = _liveness(steps)
    return Code(steps, lines, live, [set() for _ in steps], *_binder(code))


_known: dict[int, tuple[CodeType, Code | str]] = {}  # by id, since hashing a code object takes microseconds


def decoded(function: Callable[..., Any]) -> Code | str:
    """Or else what it has that is not understood."""
    if (found := _known.get(id(code := function.__code__))) is None:
        if len(_known) >= 4096:
            _known.clear()
        try:
            found = _known[id(code)] = code, _decoded(code)
        except Refused as reason:
            found = _known[id(code)] = code, str(reason)
    return found[1]
