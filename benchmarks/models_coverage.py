"""How much of the installed transformers `patch` reaches, and whether it is ever wrong.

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

BATCH, WIDTH = 256, 16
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


class InFloat64(torch.overrides.TorchFunctionMode):
    """Some modules compute in float32 whatever they are given."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = [torch.float64 if each is torch.float32 else each for each in args]
        return (torch.Tensor.double if function is torch.Tensor.float else function)(*args, **kwargs or {})


def compared(module: nn.Module, patched: nn.Module) -> tuple[bool, bool] | None:
    """Whether outputs and gradients are as accurate as the original's, relative to each token's largest, and whether a
    kernel ran. None if it cannot be called."""
    x = torch.randn(BATCH, WIDTH, WIDTH, dtype=torch.float64) * torch.logspace(-2, 4, WIDTH)[:, None]

    def results(each: Any) -> list[torch.Tensor]:
        y = getattr(each, "_apply_gate", each)(x.requires_grad_())
        return [y, *torch.autograd.grad(y.sum(), x)]

    def error(found: list[torch.Tensor]) -> float:
        pairs = zip(exact, found, strict=True)
        return max(((a - b).abs() / (a.abs().amax(-1, keepdim=True) + 1e-3)).max().item() for a, b in pairs)

    try:
        with InFloat64():
            exact = results(module)
    except Exception:
        return None
    with torch.profiler.profile() as profile:
        found = results(patched)
    is_same = error(found) <= max(1e-6, 4 * error(results(module)))
    return is_same, any(event.name.startswith("nonlin::") for event in profile.events())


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
    reasons, wrong, idle = defaultdict(list), [], []
    for name, module in instances():
        if module is None:
            counts["not built"] += 1
            continue
        patched = copy.deepcopy(module)
        report = nonlin.torch.patch(patched)
        if own := [entry.detail for entry in report.skipped if not entry.name]:
            reasons[own[0]].append(name)
        is_fused = any(not entry.name for entry in report.replaced)
        counts["fused" if is_fused else "child replaced" if report.replaced else "nothing replaced"] += 1
        if report.replaced and (found := compared(module, patched)) is not None:
            is_same, has_kernel = found
            counts["compared"] += 1
            counts["compared, and ran no kernel"] += not has_kernel
            idle += [name] * (is_fused and not has_kernel)
            wrong += [name] * (not is_same)
    print(
        f"transformers {transformers.__version__}", *(f"{count:5} {what}" for what, count in counts.items()), sep="\n"
    )
    for reason, names in reasons.items():
        print(f"skipped because {reason}: {', '.join(names)}")
    print(f"fused, but no kernel pays: {', '.join(idle) or 'none'}")
    print(f"differ: {', '.join(wrong) or 'none'}")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
