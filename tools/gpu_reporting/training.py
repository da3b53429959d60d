"""A training step of whole models with random weights: eager, patched, and patched with recompute."""

import copy
import gc
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from generated import table

from gpu_reporting import Figures, Item, Results, Section, Settings, device
from nonlin._cli.bench import timing
from nonlin.torch._compiling import running

_VARIANTS = ("eager", "patched", "recompute")
# Of all gradients together, relative to their norm. Eager rounds each intermediate to the dtype, and a model's kinks
# and quantisers amplify that. A wrong kernel moves it by far more.
_AGREEMENT = 0.1


class Model(NamedTuple):
    """Built by the function of its name in benchmarks/models_zoo.py."""

    label: str
    dtype: str
    sizes: dict[str, int]
    tiny: dict[str, int]  # which need the same kernels, or nearly


_SMALLEST = running.SMALLEST
_TINY_LANGUAGE = {"width": 128, "layers": 1, "batch": 1, "length": 8}
_MODELS = {
    "llama": Model(
        "Llama, 8 layers of 2048 (4×2048)",
        "bfloat16",
        {"width": 2048, "layers": 8, "batch": 4, "length": 2048},
        _TINY_LANGUAGE,
    ),
    "gpt2": Model(
        "GPT-2 (16×1024)", "bfloat16", {"width": 768, "layers": 12, "batch": 16, "length": 1024}, _TINY_LANGUAGE
    ),
    "apertus": Model(
        "Apertus, 4 layers of 2048 (4×2048)",
        "bfloat16",
        {"width": 2048, "layers": 4, "batch": 4, "length": 2048},
        _TINY_LANGUAGE,
    ),
    "dac": Model("DAC (8×16384)", "float32", {"width": 64, "batch": 8}, {"width": 2, "batch": 1, "samples": 1024}),
    "mobilenet": Model("MobileNetV2 (128×224²)", "float32", {"batch": 128}, {"batch": 2, "side": 33}),
    "pinn": Model("Physics-informed MLP (2²⁰ points)", "float32", {"count": 2**20}, {"count": 16}),
}
_TOO_DEEP_TO_INTERPRET = ("dac", "mobilenet")  # dozens of activations a step, which take minutes at any width


def items(settings: Settings) -> list[Item]:
    for name in settings.models:
        if name not in _MODELS:
            raise ValueError(f"a model must be one of {', '.join(_MODELS)}, got {name!r}")
    usual = [name for name in _MODELS if not (settings.interpreted and name in _TOO_DEEP_TO_INTERPRET)]
    return [{"model": name} for name in settings.models or usual]


def _variants(name: str, settings: Settings, *, tiny: bool) -> dict[str, tuple[Any, Callable[[], None]]]:
    """Each variant's task and step, on its own copy of the same weights."""
    import models
    import models_zoo
    import transformers

    transformers.logging.set_verbosity_error()
    model = _MODELS[name]
    running.SMALLEST = 2 if tiny else _SMALLEST  # or a tiny model would be left to PyTorch
    torch.manual_seed(0)
    with torch.device(settings.device):
        task = getattr(models_zoo, name)(**(model.tiny if tiny else model.sizes))
    task.model.to(settings.device, getattr(torch, model.dtype))
    tasks = {variant: task._replace(model=copy.deepcopy(task.model)) for variant in _VARIANTS}
    return {variant: (each, models.prepare(each, variant, dropout=False)["step"]) for variant, each in tasks.items()}


def _loss_and_gradient(task: Any) -> tuple[float, torch.Tensor]:
    torch.manual_seed(1)  # for dropout
    loss = task.loss(task.model)
    loss.backward()
    gradient = torch.cat([each.grad.flatten().float() for each in task.model.parameters() if each.grad is not None])
    task.model.zero_grad()
    return loss.item(), gradient


def _agreement(variants: dict[str, tuple[Any, Callable[[], None]]]) -> dict[str, Figures]:
    """Eager is compared with a second run of itself, which shows what the device's own atomics change."""
    loss, gradient = _loss_and_gradient(variants["eager"][0])
    figures = {}
    for variant, (task, _) in variants.items():
        own_loss, own = _loss_and_gradient(task)
        difference = ((own - gradient).norm() / gradient.norm()).item()
        if not math.isfinite(own_loss + difference):
            raise ArithmeticError(f"{variant}: the loss is {own_loss} for {loss}, and gradients differ by {difference}")
        figures[variant] = {"loss": own_loss, "gradient_difference": float(f"{difference:.3g}")}
    return figures


def _peak_mib(task: Any, step: Callable[[], None], settings: Settings) -> float:
    """Above what was allocated before the step, which is the weights of all variants."""
    if settings.interpreted:
        import models

        return float(models.memory(task, step)["peak_mib"])
    gc.collect()  # or garbage that is freed during the step would lower the figure
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return round((torch.cuda.max_memory_allocated() - before) / 2**20, 1)


def warm(item: Item, settings: Settings) -> None:
    _variants(item["model"], settings, tiny=True)["recompute"][1]()


def measure(item: Item, settings: Settings) -> Figures:
    variants = _variants(item["model"], settings, tiny=settings.interpreted)
    figures: Figures = _agreement(variants)
    for variant in _VARIANTS[1:]:
        with device.launching() as launched:
            variants[variant][1]()
        figures[variant]["launches"] = len(launched)
    steps = {variant: step for variant, (_, step) in variants.items()}
    seconds = timing.interleaved(steps, 1 if settings.interpreted else 3, device.clock(settings))
    for variant, (task, step) in variants.items():
        figures[variant] |= {"step_ms": round(1000 * seconds[variant], 3), "peak_mib": _peak_mib(task, step, settings)}
    noise, *differences = (figures[variant]["gradient_difference"] for variant in _VARIANTS)
    if max(differences) > _AGREEMENT + 2 * noise:
        figures["wrong"] = f"gradients differ from eager's by {max(differences):.2g} of their norm"
    return figures


def render(results: Results) -> str:
    rows = []
    for item, figures in results:
        model, (eager, *others) = _MODELS[item["model"]], (figures[variant] for variant in _VARIANTS)
        rows.append([
            f"{model.label}, {model.dtype}",
            f"{eager['step_ms']:.1f} ms",
            *(f"{eager['step_ms'] / each['step_ms']:.2f}×" for each in others),
            " / ".join(f"{each['peak_mib']:,.0f}" for each in (eager, *others)),
            " / ".join(f"{each['gradient_difference']:.1g}" for each in (eager, *others)),
        ])  # fmt: skip
    return (
        "A step is forward, backward and an SGD update, with random weights. The last two columns are\n"
        "**eager / patched / with recompute**: a step's peak memory above the weights, and the distance of all its\n"
        "gradients from those of another eager step, relative to their norm.\n\n"
    ) + table(["Model", "Eager", "Patched", "With recompute", "Peak MiB", "Gradients differ by"], rows)


SECTION = Section("Whole models", items, measure, render, alone=11, warm=warm, limit=75)
