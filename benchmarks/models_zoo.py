"""The models that benchmarks/models.py and tools/gpu_report.py train, each with its input and its loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import (
    ApertusConfig,
    ApertusForCausalLM,
    DacConfig,
    DacModel,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    MobileNetV2Config,
    MobileNetV2ForImageClassification,
    ResNetConfig,
    ResNetForImageClassification,
)


class Task(NamedTuple):
    model: nn.Module
    loss: Callable[[Any], Tensor]  # of the model, or of its compiled form


def _language(model: Any, batch: int, length: int = 256) -> Task:
    tokens = torch.randint(model.config.vocab_size, (batch, length))
    return Task(model, lambda run: run(input_ids=tokens, labels=tokens, use_cache=False).loss)


def _vision(model: nn.Module, batch: int = 4, side: int = 224) -> Task:
    images, labels = torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))
    return Task(model, lambda run: run(pixel_values=images, labels=labels).loss)


def distilgpt2() -> Task:
    """distilgpt2 (2×256)"""
    return _language(GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2"), batch=2)


def smollm2() -> Task:
    """SmolLM2-135M (1×256)"""
    model = LlamaForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    return _language(model, batch=1)


def gpt2(width: int, layers: int, batch: int, length: int) -> Task:
    config = GPT2Config(n_embd=width, n_layer=layers, n_head=width // 64, vocab_size=64 * width)
    return _language(GPT2LMHeadModel(config), batch, length)


def llama(width: int, layers: int, batch: int, length: int) -> Task:
    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=max(width // 256, 1),
        vocab_size=16 * width,
    )
    return _language(LlamaForCausalLM(config), batch, length)


def apertus(width: int = 512, layers: int = 4, batch: int = 2, length: int = 256) -> Task:
    """Apertus* (2×256)"""
    config = ApertusConfig(  # the proportions of Apertus-8B, by default at an eighth of its width and depth
        hidden_size=width,
        intermediate_size=width * 21 // 4,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        num_key_value_heads=max(width // 512, 1),
        vocab_size=2 * width,
    )
    return _language(ApertusForCausalLM(config).float(), batch, length)


def dac(width: int = 32, batch: int = 2, samples: int = 16384) -> Task:
    """DAC* (2×16384)"""
    audio = torch.randn(batch, 1, samples) / 10

    def loss(run: Any) -> Tensor:
        output = run(audio)
        return output.loss.mean() + (output.audio_values - audio[:, 0]).square().mean()

    return Task(DacModel(DacConfig(encoder_hidden_size=width, decoder_hidden_size=16 * width)), loss)


def mobilenet(batch: int = 4, side: int = 224) -> Task:
    """MobileNetV2* (4×224²)"""
    return _vision(MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=1000)), batch, side)


def resnet() -> Task:
    """ResNet-50* (4×224²)"""
    return _vision(ResNetForImageClassification(ResNetConfig(num_labels=1000)))


def pinn(count: int = 8192) -> Task:
    """Physics-informed MLP* (8192 points)"""
    hidden = [layer for width in (1, 64, 64, 64) for layer in (nn.Linear(width, 64), nn.SiLU())]
    points = torch.rand(count, 1)

    def loss(run: Any) -> Tensor:
        """The residual of u″ = −sin x."""
        x = points.clone().requires_grad_()
        (slope,) = torch.autograd.grad(run(x).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return (curvature + points.sin()).square().mean()

    return Task(nn.Sequential(*hidden, nn.Linear(64, 1)), loss)


MODELS = {build.__name__: build for build in (distilgpt2, smollm2, apertus, dac, mobilenet, resnet, pinn)}
