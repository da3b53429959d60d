"""Run a Python function step by step. Each call, operator and attribute is left to a subclass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from nonlin.torch._patching.bytecode import NULL, Code, mapping, packed

Keywords = dict[str, Any]


@dataclass(slots=True)
class Frame:
    function: Any
    code: Code
    variables: dict[str, Any]
    stack: list[Any] = field(default_factory=list)
    position: int = 0  # of the next step

    def needed(self) -> frozenset[str]:
        """The variables that may be read after the step that is running, whichever way that goes."""
        return self.code.live[self.position - 1]


class Interpreter(ABC):
    """A subclass may let values stand for others. They get no farther than these frames but through its own methods."""

    def __init__(self) -> None:
        self.frames: list[Frame] = []

    @abstractmethod
    def call(self, function: Any, args: Sequence[Any], kwargs: Keywords) -> Any: ...

    @abstractmethod
    def attribute(self, owner: Any, name: str) -> Any: ...

    @abstractmethod
    def method(self, owner: Any, name: str) -> tuple[Any, Any]:
        """A function and its self, or a bound one and NULL."""

    @abstractmethod
    def truth(self, value: Any) -> bool: ...

    def is_none(self, value: Any) -> bool:
        return value is None

    def following(self, iterator: Any) -> Any:
        """NULL at its end."""
        return self.call(next, [iterator, NULL], {})

    def live(self) -> Iterator[Any]:
        """The values that a later step may read."""
        for frame in self.frames:
            yield from frame.stack
            yield from map(frame.variables.get, frame.needed())

    def frame(self, function: Any, code: Code, args: Sequence[Any], kwargs: Keywords) -> Frame | None:
        """None if the arguments do not fit."""
        count = function.__code__.co_argcount
        if kwargs or not len(args) == count == len(code.names):
            bind = FunctionType(code.binder, {}, None, function.__defaults__)
            bind.__kwdefaults__ = function.__kwdefaults__
            try:
                args = bind(*args, **kwargs)
            except TypeError:
                return None
            for k in range(count + function.__code__.co_kwonlyargcount, len(args)):  # *args and **kwargs
                items = args[k] if type(args[k]) is tuple else [each for pair in args[k].items() for each in pair]
                args[k] = self.call(packed if items is args[k] else mapping, items, {})
        return Frame(function, code, dict(zip(code.names, args, strict=True)))

    def run(self, frame: Frame) -> Any:
        self.frames.append(frame)
        try:
            return self._run(frame)
        except Exception as error:
            code, line = frame.function.__code__, frame.code.lines[frame.position - 1]
            error.add_note(f'nonlin.torch.patch was running "{code.co_filename}", line {line}, in {code.co_name}')
            raise
        finally:
            self.frames.pop()

    def _run(self, frame: Frame) -> Any:
        steps, stack, variables = frame.code.steps, frame.stack, frame.variables
        while True:
            kind, detail, count = steps[frame.position]
            frame.position += 1
            if kind == "load":
                if detail not in variables:
                    raise UnboundLocalError(f"cannot access local variable {detail!r}, which has no value")
                stack.append(variables[detail])
            elif kind == "attribute":
                stack.append(self.attribute(stack.pop(), detail))
            elif kind == "constant":
                stack.append(detail)
            elif kind == "apply":
                stack.append(self.call(detail, _taken(stack, count), {}))
            elif kind == "call":
                stack.append(self._called(frame, _taken(stack, count), detail))
            elif kind == "method":
                stack += self.method(stack.pop(), detail)
            elif kind == "store":
                variables[detail] = stack.pop()
            elif kind in ("branch", "unless"):
                frame.position = detail if self.truth(stack.pop()) is (kind == "branch") else frame.position
            elif kind in ("if_none", "unless_none"):
                frame.position = detail if self.is_none(stack.pop()) is (kind == "if_none") else frame.position
            elif kind == "return":
                return stack.pop()
            else:
                self._rare(frame, kind, detail, count)

    def _called(self, frame: Frame, values: list[Any], names: tuple[str, ...]) -> Any:
        function, *args = values[values[0] is NULL :]
        if args and args[0] is NULL:
            del args[0]
        if function is super and not args:
            args = [_free(frame.function, "__class__"), frame.variables[frame.code.names[0]]]
        values.clear()
        return self.call(function, args, dict(zip(names, _taken(args, len(names)), strict=True)) if names else {})

    def _rare(self, frame: Frame, kind: str, detail: Any, count: int) -> None:
        stack, function = frame.stack, frame.function
        match kind:
            case "global":
                space = function.__globals__ if detail in function.__globals__ else function.__builtins__
                if detail not in space:
                    raise NameError(f"name {detail!r} is not defined")
                stack.append(space[detail])
            case "jump":
                frame.position = detail
            case "next":
                stack.append(self.following(stack[-1]))
                if stack[-1] is NULL:
                    frame.position = detail
                    _taken(stack, count)
            case "truth":
                stack.append(self.truth(stack.pop()))
            case "free":
                stack.append(_free(function, detail))
            case "pop":
                stack.pop()
            case "copy":
                stack.append(stack[-detail])
            case "swap":
                stack[-1], stack[-detail] = stack[-detail], stack[-1]
            case "unpack":
                stack += reversed(values) if type(values := stack.pop()) is tuple else [values] * detail
            case "spread":
                called, args, *keywords = (each for each in _taken(stack, 4) if each is not NULL)
                args, kwargs = self.call(tuple, [args], {}), keywords[0] if keywords else {}
                stack.append(
                    self.call(called, args if type(args) is tuple else [args], kwargs if type(kwargs) is dict else {})
                )


def _taken(stack: list[Any], count: int) -> list[Any]:
    values = stack[len(stack) - count :]
    del stack[len(stack) - count :]
    return values


def _free(function: Any, name: str) -> Any:
    try:
        return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
    except ValueError:
        raise NameError(f"cannot access free variable {name!r}, which has no value") from None
