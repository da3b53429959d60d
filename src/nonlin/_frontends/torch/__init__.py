"""PyTorch tensors. Everything that imports PyTorch for them comes through here, and so past the check of its version.

frontend    checks a call once, which leaves a prepared call
guards      finds the prepared call for tensors like those of an earlier one
launching   its allocations and its launch, on one of the `devices`
keeping     chooses what autograd keeps of it
recording   the one Function that runs it and saves that
execute     computes for tensors that no kernel can read, through `dispatcher`, `export`, `distributed` or `portable`
private     the only module that touches PyTorch's private interfaces
"""

import re

import torch

_OLDEST = (2, 8)

if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST:
    raise ImportError("nonlin needs PyTorch {}.{} or later, got {}".format(*_OLDEST, torch.__version__))
