"""The models that benchmarks/models.py trains, each with its input and its loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import (
    ApertusConfig,
    ApertusForCausalLM,
    DacConfig,
    DacModel,
    GPT2LMHeadModel,
    LlamaForCausalLM,
    MobileNetV2Config,
    MobileNetV2ForImageClassification,
    ResNetConfig,
    ResNetForImageClassification,
)


class Task(NamedTuple):
    model: nn.Module
    loss: Callable[[Any], Tensor]  # of the model, or of its compiled form


def _language(model: Any, batch: int) -> Task:
    tokens = torch.randint(model.config.vocab_size, (batch, 256))
    return Task(model, lambda run: run(input_ids=tokens, labels=tokens, use_cache=False).loss)


def _vision(model: nn.Module) -> Task:
    images, labels = torch.randn(4, 3, 224, 224), torch.randint(1000, (4,))
    return Task(model, lambda run: run(pixel_values=images, labels=labels).loss)


def distilgpt2() -> Task:
    """distilgpt2 (2×256)"""
    return _language(GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2"), batch=2)


def smollm2() -> Task:
    """SmolLM2-135M (1×256)"""
    model = LlamaForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    return _language(model, batch=1)


def apertus() -> Task:
    """Apertus* (2×256)"""
    config = ApertusConfig(  # the proportions of Apertus-8B, at an eighth of its width and depth
        hidden_size=512,
        intermediate_size=2688,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=1,
        vocab_size=1024,
    )
    return _language(ApertusForCausalLM(config).float(), batch=2)


def dac() -> Task:
    """DAC* (2×16384)"""
    audio = torch.randn(2, 1, 16384) / 10

    def loss(run: Any) -> Tensor:
        output = run(audio)
        return output.loss.mean() + (output.audio_values - audio[:, 0]).square().mean()

    return Task(DacModel(DacConfig(encoder_hidden_size=32, decoder_hidden_size=512)), loss)


def mobilenet() -> Task:
    """MobileNetV2* (4×224²)"""
    return _vision(MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=1000)))


def resnet() -> Task:
    """ResNet-50* (4×224²)"""
    return _vision(ResNetForImageClassification(ResNetConfig(num_labels=1000)))


def pinn() -> Task:
    """Physics-informed MLP* (8192 points)"""
    hidden = [layer for width in (1, 64, 64, 64) for layer in (nn.Linear(width, 64), nn.SiLU())]
    points = torch.rand(8192, 1)

    def loss(run: Any) -> Tensor:
        """The residual of u″ = −sin x."""
        x = points.clone().requires_grad_()
        (slope,) = torch.autograd.grad(run(x).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return (curvature + points.sin()).square().mean()

    return Task(nn.Sequential(*hidden, nn.Linear(64, 1)), loss)


MODELS = {build.__name__: build for build in (distilgpt2, smollm2, apertus, dac, mobilenet, resnet, pinn)}
