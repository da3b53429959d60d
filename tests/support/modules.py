"""Small models built from configs, and ways to compare a patched module with its original."""

import copy

import torch
import transformers as hf
from torch import nn

import nonlin.torch
from support import compiling

_LANGUAGE = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_T5 = {
    "vocab_size": 32,
    "d_model": 16,
    "d_ff": 32,
    "d_kv": 8,
    "num_layers": 1,
    "num_heads": 2,
    "decoder_start_token_id": 0,
}
_DAC = {
    "encoder_hidden_size": 4,
    "decoder_hidden_size": 16,
    "downsampling_ratios": [2, 2],
    "n_codebooks": 1,
    "codebook_size": 8,
}

# name: (builder, the class that must be replaced, the calls of its kernel)
MODELS = {
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=32, n_embd=16, n_layer=2, n_head=2)),
        "NewGELUActivation",
        "mul, pow, add, tanh",
    ),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**_LANGUAGE)), "LlamaMLP", "silu, mul"),
    "gemma": (lambda: hf.GemmaForCausalLM(hf.GemmaConfig(**_LANGUAGE, head_dim=8)), "GemmaMLP", "gelu, mul"),
    "phi3": (lambda: hf.Phi3ForCausalLM(hf.Phi3Config(**_LANGUAGE)), "Phi3MLP", "silu, mul"),
    "mixtral": (lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**_LANGUAGE)), "MixtralExperts", "silu, mul"),
    "apertus": (
        lambda: hf.ApertusForCausalLM(hf.ApertusConfig(**_LANGUAGE)).float(),
        "XIELUActivation",
        "gt, mul, add, min, expm1, sub, where",
    ),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(hf.T5Config(**_T5, feed_forward_proj="gated-gelu")),
        "T5DenseGatedActDense",
        "mul, pow, add, tanh",
    ),
    "dac": (lambda: hf.DacModel(hf.DacConfig(**_DAC)), "Snake1d", "mul, sin, pow, add"),
    "mobilenet": (
        lambda: hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(depth_multiplier=0.25)),
        "ReLU6",
        "hardtanh",
    ),
    "resnet": (
        lambda: hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])),
        "ReLU",
        "relu",
    ),
}


def build(name):
    torch.manual_seed(0)
    return MODELS[name][0]().train()


def loss_of(model):
    """On the same batch, with the same dropout, at every call."""
    torch.manual_seed(1)
    if model.main_input_name == "pixel_values":
        return model(torch.randn(2, 3, 64, 64).to(model.dtype), labels=torch.tensor([0, 1])).loss
    if model.main_input_name == "input_values":
        return model(torch.randn(2, 1, 256)).audio_values.square().mean()
    tokens = torch.randint(3, 32, (2, 16))
    return model(tokens, labels=tokens, use_cache=False).loss


def gradients(loss, module, *inputs):
    return torch.autograd.grad(loss, [*inputs, *module.parameters()], materialize_grads=True)


def patched_copy(module, **options):
    twin = copy.deepcopy(module)
    return twin, nonlin.torch.patch(twin, **options)


def kernels_in(y):
    """How many of nonlin's activations autograd recorded on the way to y."""
    seen, waiting = set(), [y.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    return sum(getattr(getattr(node, "_forward_cls", None), "__name__", "").startswith("nonlin") for node in seen)


def saved_bytes(module, run):
    """Of the distinct storages that autograd keeps while `run` runs, the module's parameters aside."""
    return compiling.saved_bytes(run, weights=module.parameters())[1]


def assert_same(module, twin, x, **tolerances):
    """The output and every gradient."""
    results = []
    for each in (twin, module):
        torch.manual_seed(2)
        leaf = x.clone().requires_grad_()
        y = each(leaf.clone())
        results.append((y, *gradients((y * torch.rand(y.shape)).sum(), each, leaf)))
    torch.testing.assert_close(*results, **tolerances)


def leaf(forward, name="Mystery"):
    module = type(name, (nn.Module,), {"forward": forward})()
    module.alpha, module.beta = nn.Parameter(torch.linspace(0.5, 2, 8)), nn.Parameter(torch.tensor(0.7))
    return module


def mlp(forward, act=None):
    torch.manual_seed(0)
    module = type("Block", (nn.Module,), {"forward": forward})()
    module.a, module.b, module.both, module.out = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 16), nn.Linear(8, 8)
    module.act, module.limit = act or nn.SiLU(), None
    return module


def split(self, x):
    gate = self.act(self.a(x))
    if self.limit is not None:
        gate = gate.clamp(max=self.limit)
    return self.out(gate * self.b(x))
