"""How much of the installed transformers `patch` recognizes, and whether it is ever wrong.

    python benchmarks/models_coverage.py

Builds each MLP and activation class that a small default config can build, patches a copy, and compares the two in
float64 on inputs from 0.01 to 10,000. Exits with 1 if any differ.
"""

import contextlib
import copy
import importlib
import inspect
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

import nonlin.torch

WIDTH = 16
CLASSES = re.compile(
    r"^class (\w*(?:MLP|Mlp|FFN|FeedForward|GLU|Gated\w*Act\w*|Experts|Snake\w*|Gelu))\(nn\.Module", re.M
)
SIZES = re.compile(r"(size|dim|dims|features|channels|width|^d_model|^d_ff|^n_embd|^n_inner)$")


def small_configs(module: Any) -> Iterator[Any]:
    for cls in list(vars(module).values()):
        if inspect.isclass(cls) and issubclass(cls, transformers.PreTrainedConfig):
            with contextlib.suppress(Exception):
                config = cls()
                for name, value in list(vars(config).items()):
                    if type(value) is int and value > WIDTH and (SIZES.search(name) or "experts" in name):
                        setattr(config, name, WIDTH)
                yield config


def build(cls: type[nn.Module], configs: list[Any]) -> nn.Module | None:
    required = [name for name, each in inspect.signature(cls).parameters.items() if each.default is each.empty]
    for config in configs:
        args = [
            config if "config" in name else 0 if "idx" in name else WIDTH for name in required if "args" not in name
        ]
        with contextlib.suppress(Exception):
            with torch.device("meta"):
                if sum(each.numel() for each in cls(*args).parameters()) > 1e6:
                    continue
            module = cls(*args).double().eval()
            for each in module.parameters():
                nn.init.normal_(each, std=0.5)
            return module
    return None


def difference(module: nn.Module, patched: nn.Module) -> float | None:
    """The largest error of an output or a gradient, relative to its token's largest. None if it cannot be called."""
    x = torch.randn(1, WIDTH, WIDTH, dtype=torch.float64) * torch.logspace(-2, 4, WIDTH)[:, None]

    def results(each: Any) -> list[torch.Tensor]:
        y = getattr(each, "_apply_gate", each)(x.requires_grad_())
        return [y, *torch.autograd.grad(y.sum(), x)]

    try:
        expected = results(module)
    except Exception:
        return None
    pairs = zip(expected, results(patched), strict=True)
    return max(((a - b).abs() / (a.abs().amax(-1, keepdim=True) + 1e-3)).max().item() for a, b in pairs)


def instances() -> Iterator[tuple[str, nn.Module | None]]:
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        if names := CLASSES.findall(path.read_text(encoding="utf-8")):
            try:
                source = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
            except Exception:  # it needs a package that is not installed
                yield from ((name, None) for name in names)
                continue
            configs = list(small_configs(source))
            yield from ((name, build(getattr(source, name), configs)) for name in names)


def main() -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    counts: Counter[str] = Counter()
    reasons, wrong = defaultdict(list), []
    for name, module in instances():
        if module is None:
            counts["not built"] += 1
            continue
        patched = copy.deepcopy(module)
        report = nonlin.torch.patch(patched)
        if own := [entry.detail for entry in report.skipped if not entry.name]:
            counts["skipped"] += 1
            reasons[own[0]].append(name)
        elif own := [entry.detail for entry in report.replaced if not entry.name]:
            counts["fused, gated" if "glu" in own[0] or "gated" in own[0] else "fused, not gated"] += 1
        else:
            counts["not gated, child replaced" if report.replaced else "nothing to replace"] += 1
        if report.replaced and (error := difference(module, patched)) is not None:
            counts["compared"] += 1
            if not error < 1e-6:  # some compute in float32 whatever they are given
                wrong.append(f"{name} ({error:.1e})")
    print(
        f"transformers {transformers.__version__}", *(f"{count:5} {what}" for what, count in counts.items()), sep="\n"
    )
    for reason, names in reasons.items():
        print(f"skipped because {reason}: {', '.join(names)}")
    print(f"differ: {', '.join(wrong) or 'none'}")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
