"""The models that benchmarks/models.py and tools/gpu_report.py train, with random weights, an input and a loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import Tensor, nn


class Task(NamedTuple):
    model: nn.Module
    loss: Callable[[Any], Tensor]  # of the model, or of its compiled form
    infer: Callable[[Any], object] | None = None  # what to run under no_grad, if not the loss
    decode: Callable[[Any], object] | None = None  # one token at a time


def _language(model: Any, batch: int, length: int = 256) -> Task:
    tokens = torch.randint(model.config.vocab_size, (batch, length))

    def decode(run: Any) -> None:
        cache = run(input_ids=tokens[:1, :4], use_cache=True).past_key_values
        for token in tokens[0, 4:20]:
            cache = run(input_ids=token.clone().view(1, 1), past_key_values=cache, use_cache=True).past_key_values

    return Task(
        model,
        lambda run: run(input_ids=tokens, labels=tokens, use_cache=False).loss,
        lambda run: run(input_ids=tokens, use_cache=False),
        decode,
    )


def _mean_square(model: nn.Module, *shape: int) -> Task:
    x = torch.randn(shape)

    def loss(run: Any) -> Tensor:
        y = run(x)
        return (y if isinstance(y, Tensor) else y[0]).square().mean()

    return Task(model, loss)


def efficientnet() -> Task:
    """EfficientNet-B0 (4×224²)"""
    config = hf.EfficientNetConfig(width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280, image_size=224)
    return _mean_square(hf.EfficientNetModel(config), 4, 3, 224, 224)


def mobilenet(batch: int = 4, side: int = 224) -> Task:
    """MobileNetV2 (4×224²)"""
    return _mean_square(hf.MobileNetV2Model(hf.MobileNetV2Config(tf_padding=False)), batch, 3, side, side)


def resnet() -> Task:
    """ResNet-50 (4×224²)"""
    return _mean_square(hf.ResNetModel(hf.ResNetConfig()), 4, 3, 224, 224)


def convnext() -> Task:
    """ConvNeXt-T (4×224²)"""
    return _mean_square(hf.ConvNextModel(hf.ConvNextConfig()), 4, 3, 224, 224)


def vae() -> Task:
    """Diffusion VAE (2×128²)"""
    from diffusers import AutoencoderKL  # which the other models do without

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 3, "up_block_types": ("UpDecoderBlock2D",) * 3}
    return _mean_square(AutoencoderKL(**blocks, block_out_channels=(32, 64, 128), layers_per_block=2), 2, 3, 128, 128)


def hifigan() -> Task:
    """HiFi-GAN (2×64 frames)"""
    return _mean_square(hf.SpeechT5HifiGan(hf.SpeechT5HifiGanConfig()), 2, 64, 80)


def encoder() -> Task:
    """`nn.TransformerEncoder` (16×128)"""
    layer = nn.TransformerEncoderLayer(384, 6, 1536, activation="gelu", batch_first=True)
    return _mean_square(nn.TransformerEncoder(layer, 6), 16, 128, 384)


def distilgpt2() -> Task:
    """distilgpt2 (2×256)"""
    return _language(hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6)), batch=2)


def smollm2() -> Task:
    """SmolLM2-135M (1×256)"""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = hf.LlamaConfig(vocab_size=49152, tie_word_embeddings=True, num_hidden_layers=30, **sizes)
    return _language(hf.LlamaForCausalLM(config), batch=1)


class _NormedLSTM(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.from_input, self.from_state = nn.Linear(width, 4 * width), nn.Linear(width, 4 * width)
        self.norm = nn.LayerNorm(4 * width)

    def forward(self, sequence: Tensor) -> Tensor:
        state = cell = torch.zeros_like(sequence[0])
        for x in sequence:
            write, forget, candidate, read = self.norm(self.from_input(x) + self.from_state(state)).chunk(4, -1)
            cell = forget.sigmoid() * cell + write.sigmoid() * candidate.tanh()
            state = read.sigmoid() * cell.tanh()
        return state


def lstm() -> Task:
    """Layer-normed LSTM (256×32)"""
    return _mean_square(_NormedLSTM(256), 32, 256, 256)


def gpt2(width: int, layers: int, batch: int, length: int) -> Task:
    config = hf.GPT2Config(n_embd=width, n_layer=layers, n_head=width // 64, vocab_size=64 * width)
    return _language(hf.GPT2LMHeadModel(config), batch, length)


def llama(width: int, layers: int, batch: int, length: int) -> Task:
    config = hf.LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=max(width // 256, 1),
        vocab_size=16 * width,
    )
    return _language(hf.LlamaForCausalLM(config), batch, length)


def apertus(width: int = 512, layers: int = 4, batch: int = 2, length: int = 256) -> Task:
    """Apertus (2×256)"""
    config = hf.ApertusConfig(  # the proportions of Apertus-8B, by default at an eighth of its width and depth
        hidden_size=width,
        intermediate_size=width * 21 // 4,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        num_key_value_heads=max(width // 512, 1),
        vocab_size=2 * width,
    )
    return _language(hf.ApertusForCausalLM(config).float(), batch, length)


def dac(width: int = 32, batch: int = 2, samples: int = 16384) -> Task:
    """DAC (2×16384)"""
    audio = torch.randn(batch, 1, samples) / 10

    def loss(run: Any) -> Tensor:
        output = run(audio)
        return output.loss.mean() + (output.audio_values - audio[:, 0]).square().mean()

    return Task(hf.DacModel(hf.DacConfig(encoder_hidden_size=width, decoder_hidden_size=16 * width)), loss)


def pinn(count: int = 8192) -> Task:
    """Physics-informed MLP (8192 points)"""
    hidden = [layer for width in (1, 64, 64, 64) for layer in (nn.Linear(width, 64), nn.SiLU())]
    points = torch.rand(count, 1)

    def loss(run: Any) -> Tensor:
        """The residual of u″ = −sin x."""
        x = points.clone().requires_grad_()
        (slope,) = torch.autograd.grad(run(x).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return (curvature + points.sin()).square().mean()

    return Task(nn.Sequential(*hidden, nn.Linear(64, 1)), loss, lambda run: run(points))


_ALL = efficientnet, mobilenet, resnet, convnext, vae, hifigan, encoder, distilgpt2, smollm2, lstm, apertus, dac, pinn
MODELS = {build.__name__: build for build in _ALL}
