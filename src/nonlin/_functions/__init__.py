"""The functions that stand beside an activation in a model: norms, softmax and dropout. Nothing but definitions."""

from nonlin._functions.norms import batch_norm, group_norm, layer_norm, rms_norm
from nonlin._functions.regularizers import dropout
from nonlin._functions.softmaxes import log_softmax, logsumexp, softmax

__all__ = ["batch_norm", "dropout", "group_norm", "layer_norm", "log_softmax", "logsumexp", "rms_norm", "softmax"]
