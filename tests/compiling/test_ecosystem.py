"""The backend as others reach it: by name, from transformers and peft, and on a machine without a compiler."""

import copy

import pytest
import torch
from support.compiling import Spy, kernels_run, saved_bytes
from support.processes import python
from support.twins import WIDTH, Gated, outcome, rows, step
from torch import nn
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("any_size")


def test_a_module_compiles_in_place():
    model, x = Gated(), rows()
    expected = outcome(step, model, x)
    model.compile(backend="nonlin", mode="default")
    found, kernels = kernels_run(outcome, step, model, x)
    assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert "silu+mul" in kernels


@pytest.mark.parametrize("mode", ["max-autotune", "quick"])
def test_any_other_mode_is_refused(mode):
    with pytest.raises(Exception, match=f"no mode but 'default', got '{mode}'"):
        torch.compile(torch.sin, backend="nonlin", mode=mode)(torch.ones(3))


TRAINING = """
import sys, torch
from torch import nn
from torch.utils.checkpoint import checkpoint

assert "nonlin" not in sys.modules
model = nn.Sequential(nn.Linear(64, 128), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 64), nn.Tanh(), nn.Softmax(1))
run = lambda x: checkpoint(model, model(x), use_reentrant=False)
compiled, x = torch.compile(run, backend="nonlin", fullgraph=True), torch.randn(128, 64)
for _ in range(2):
    with torch.profiler.profile() as profile:
        found, expected = (torch.autograd.grad(each(x)[:, 0].sum(), model.parameters()) for each in (compiled, run))
    torch.testing.assert_close(found, expected)
print(any(event.name == "nonlin::layer_norm+gelu" for event in profile.events()))
"""


@pytest.mark.long
def test_the_name_is_enough_and_no_compiler_is_needed():
    assert python(TRAINING, env={"CC": "/nonexistent", "CXX": "/nonexistent", "PATH": ""}).stdout == "True\n"


@pytest.mark.long
@pytest.mark.parametrize(
    ("forced", "fuses"), [("all", False), ("saving,origin", True), ("guards,function,frames,save_statement", True)]
)
def test_the_fallbacks_for_private_interfaces(forced, fuses):
    assert python(TRAINING, env={"NONLIN_TORCH_FALLBACKS": forced}).stdout == f"{fuses}\n"


def language_model():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    return transformers.LlamaForCausalLM(config)


@pytest.mark.long
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_of_transformers(reentrant):
    """Dynamo takes its checkpoints only if it may skip the side effects that transformers has there."""
    model, tokens = language_model().train(), torch.randint(50, (2, 12))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def run(model, tokens):
        (loss := model(tokens, labels=tokens, use_cache=False).loss).backward()
        return loss

    expected = outcome(run, model, tokens)
    model.compile(backend="nonlin")
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        found, kernels = kernels_run(outcome, run, model, tokens)
    assert_close(found, expected)
    assert kernels.count("silu+mul") >= 4


@pytest.mark.long
def test_generation_with_a_cache():
    model, spy, tokens = language_model().eval(), Spy(), torch.randint(3, 50, (2, 5))
    options = {"min_new_tokens": 12, "max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(tokens, **options)
    model.forward = torch.compile(model.forward, backend=spy)
    found, kernels = kernels_run(lambda: model.generate(tokens, **options))
    assert_close((found.sequences, found.logits), (expected.sequences, expected.logits))
    assert kernels.count("silu+mul") == 2 * 12
    assert spy.graphs <= 3  # for the prompt, the first token, and any later one


@pytest.mark.long
def test_the_trainer_of_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    model, examples = language_model(), [{"input_ids": row, "labels": row} for row in torch.randint(50, (8, 12))]

    def losses(**options):
        options |= {"max_steps": 4, "logging_steps": 1, "learning_rate": 1e-2, "save_strategy": "no", "report_to": []}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, **options)
        (trainer := transformers.Trainer(copy.deepcopy(model), arguments, train_dataset=examples)).train()
        return [entry["loss"] for entry in trainer.state.log_history[:4]]

    expected = losses()
    found, kernels = kernels_run(lambda: losses(torch_compile_backend="nonlin"))
    assert found == pytest.approx(expected, rel=1e-4)
    assert "silu+mul" in kernels


@pytest.mark.long
@pytest.mark.parametrize("p", [0.0, 0.2])
@pytest.mark.parametrize("dropout", [False, True])
def test_a_float32_adapter_on_a_bfloat16_model_keeps_a_recipe(p, dropout):
    """There are several blocks, since in a single one the recipe would only lift the peak."""
    peft = pytest.importorskip("peft")
    blocks = [nn.Sequential(nn.Linear(WIDTH, 512), nn.GELU(), nn.Linear(512, WIDTH)) for _ in range(3)]
    base = nn.Sequential(*blocks).bfloat16()
    config = peft.LoraConfig(r=2, target_modules=r"\d\.[02]", lora_dropout=p, init_lora_weights=False)
    model, x = peft.get_peft_model(base, config).train(), rows(64, dtype=torch.bfloat16)
    assert {each.dtype for each in model.parameters() if each.requires_grad} == {torch.float32}
    compiled, hidden = torch.compile(model, backend=Spy(dropout=dropout), fullgraph=True), 3 * 64 * 512
    eager, ours = (saved_bytes(each, x, weights=model.parameters())[1] / hidden for each in (model, compiled))
    assert eager > 6
    if dropout or not p:
        assert ours < 2.6  # the activation's input
    if not (dropout and p):
        expected, found = (outcome(step, model, x, each)[1:3] for each in (model, compiled))
        for a, b in zip((found[0], *found[1]), (expected[0], *expected[1]), strict=True):
            assert a is b is None or (a.dtype is b.dtype and (a - b).norm() < 0.02 * b.norm())


@pytest.mark.long
def test_a_fine_tune_follows_eagers_loss_curve():
    from pydoc_data.topics import topics

    transformers, name = pytest.importorskip("transformers"), "distilbert/distilgpt2"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name).train()
    except OSError:
        pytest.skip("needs the model")
    batches = tokenizer("\n".join(topics.values())[:20_000], return_tensors="pt").input_ids[0, :1280].view(10, 2, 64)

    def curve(model):
        torch.manual_seed(0)
        optimizer, losses = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True), []
        for batch in batches:
            (loss := model(batch, labels=batch).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    expected, spy = curve(copy.deepcopy(model)), Spy(dropout=False)
    found = curve(torch.compile(model, backend=spy))
    assert found == pytest.approx(expected, abs=1e-3)
    assert len(spy.fused) >= 3 * model.config.n_layer
