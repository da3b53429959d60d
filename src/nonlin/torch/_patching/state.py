"""What `patch` has done to a module. The words are in pickles."""

from typing import Any

from torch import nn

FUSED, DROPOUT, RECOMPUTING = "fused", "dropout", "recomputing"
FAST, HIGH = "fast", "high"  # the default precision has no word
FEATURES = "_nonlin_features"  # the attribute that holds them
# Where transformers' mixtures of experts and PyTorch's Transformer layers keep their activations.
_METHODS = "_apply_gate", "_ff_block"

REGISTERED: dict[type, Any] = {}


def features_of(module: nn.Module) -> frozenset[str]:
    found: frozenset[str] = vars(module).get(FEATURES, frozenset())
    return found


def precision_in(features: frozenset[str]) -> str:
    return FAST if FAST in features else HIGH if HIGH in features else "default"


def method_of(cls: type) -> str:
    """The one that is fused."""
    return next((name for name in _METHODS if hasattr(cls, name) and cls not in REGISTERED), "forward")


def is_ours(method: Any, module: nn.Module) -> bool:
    """Another library's wrapper may have copied the function's attributes, so the mark is the function itself."""
    function = getattr(method, "__func__", None)
    return getattr(function, FEATURES, False) is function and method.__self__ is module
