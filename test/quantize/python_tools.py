"""The Python side of round-trip.real.test.ts. Needs torch, transformers, compressed-tensors and llmcompressor.

    python_tools.py score FOLDER TEXT        prints the logprobs of TEXT's tokens after the first, as JSON
    python_tools.py make MODEL OUT SCHEME    quantises with llm-compressor; "SCHEME,2:4" prunes first
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def score(folder: str, text: str) -> None:
    from compressed_tensors.quantization import disable_quantization

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    tokens = AutoTokenizer.from_pretrained(folder)(Path(text).read_text(), return_tensors="pt").input_ids
    # The first pass decompresses the weights, some of them to BF16. The CPU back end does not round activations.
    model.register_forward_pre_hook(lambda module, _: torch.nn.Module.float(module).apply(disable_quantization) and None)
    logprobs = model(tokens).logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])
    print(json.dumps(logprobs.flatten().tolist()))


def make(name: str, out: str, recipe: str) -> None:
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    scheme, _, sparsity = recipe.partition(",")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    for module in model.model.modules():
        if sparsity and isinstance(module, torch.nn.Linear):
            quads = module.weight.view(-1, 4)
            quads.scatter_(1, quads.abs().topk(2, largest=False).indices, 0)
    oneshot(model=model, recipe=QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"]))
    model.save_pretrained(out, save_compressed=True)
    AutoTokenizer.from_pretrained(name).save_pretrained(out)
    if sparsity:
        # Releases from 0.15 on no longer write this section.
        path = Path(out, "config.json")
        config = json.loads(path.read_text())
        config["quantization_config"]["sparsity_config"] = {"format": "dense", "sparsity_structure": sparsity}
        path.write_text(json.dumps(config))


if __name__ == "__main__":
    with torch.no_grad():
        {"score": score, "make": make}[sys.argv[1]](*sys.argv[2:])
