"""Fine-tune distilgpt2 with fused activations. Needs transformers, and downloads the model (350 MB) once.

    python examples/finetune_distilgpt2.py [--text corpus.txt] [--steps 20] [--output folder] [--compile]

The only line that concerns nonlin is the call of `patch`, or with --compile that of `compile`, which also fuses
residual sums and dropout. The saved model loads without nonlin.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nonlin.torch

NAME, BATCH, LENGTH = "distilbert/distilgpt2", 2, 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="by default, the language reference that comes with Python")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", type=Path, help="a folder for the fine-tuned model")
    parser.add_argument("--compile", action="store_true", help="use the backend of torch.compile instead of patch")
    options = parser.parse_args()

    torch.manual_seed(0)
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
    if options.compile:
        model.compile(backend="nonlin")
    else:
        print(nonlin.torch.patch(model, recompute=True))

    text = options.text.read_text(encoding="utf-8") if options.text else "\n".join(topics.values())
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < 3 * BATCH * LENGTH:
        parser.error(f"the text must have at least {3 * BATCH * LENGTH} tokens, got {len(tokens)}")
    rows = tokens.unfold(0, LENGTH, LENGTH)
    held_out, training = rows[torch.randperm(len(rows))].tensor_split([2 * BATCH])

    @torch.no_grad()
    def held_out_loss() -> float:
        return float(model.eval()(held_out, labels=held_out).loss)

    before = held_out_loss()
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=5e-5, fused=True)
    for step in range(1, options.steps + 1):
        batch = training[torch.randint(len(training), (BATCH,))]
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step:3}  loss {loss.item():.3f}")
    print(f"held-out loss {before:.3f} -> {held_out_loss():.3f}")

    if options.output:
        model.save_pretrained(options.output)
        tokenizer.save_pretrained(options.output)


if __name__ == "__main__":
    main()
