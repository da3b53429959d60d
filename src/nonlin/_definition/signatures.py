"""What editors and type checkers see of a user's definition. At run time it is a plain `Activation`."""

from typing import TYPE_CHECKING, Any, Generic, ParamSpec, overload

from nonlin._definition.activation import Activation
from nonlin._definition.derivatives import Wrt

P = ParamSpec("P")

if TYPE_CHECKING:

    class Defined(Activation, Generic[P]):
        """The first overload of each pair shows the formula's own arguments. The second accepts what a ParamSpec cannot
        express: the keywords of a call, and arrays for arguments that are annotated as expressions."""

        @overload
        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Any: ...
        @overload
        def __call__(
            self, /, *args: Any, out: Any = None, precision: str | None = None,
            save: str | None = None, **kwargs: Any,
        ) -> Any: ...  # fmt: skip
        def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

        @overload
        def grad(self, g: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any: ...
        @overload
        def grad(
            self, g: Any, /, *args: Any, wrt: Wrt = None, out: Any = None, precision: str | None = None, **kwargs: Any
        ) -> Any: ...
        def grad(self, /, *args: Any, **kwargs: Any) -> Any: ...

        @overload
        def derivative(self, /, *args: P.args, **kwargs: P.kwargs) -> Any: ...
        @overload
        def derivative(
            self, /, *args: Any, order: int = 1, wrt: Wrt = None, out: Any = None, precision: str | None = None,
            **kwargs: Any,
        ) -> Any: ...  # fmt: skip
        def derivative(self, /, *args: Any, **kwargs: Any) -> Any: ...

else:
    Defined = Activation
