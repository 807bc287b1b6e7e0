"""Writes expected.json: what transformers computes in float32 for the trained models that the tests serve.

Needs torch and transformers. Run it from anywhere, then `npm run format`.

text.txt has five public-domain passages: Lincoln's Gettysburg Address, Carroll's Alice's Adventures in Wonderland,
Melville's Moby-Dick, Austen's Pride and Prejudice, and Darwin's On the Origin of Species.
"""
import copy
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

HERE = Path(__file__).parent
MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
PROMPT = "The three primary colours are"
GREEDY_TOKENS = 32


def logprobs(model, ids):
    return model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


def greedy(model, tokenizer):
    """Also gives the narrowest lead that a chosen token had, which says whether rounding could change the text."""
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    leads = []
    for _ in range(GREEDY_TOKENS):
        values, tokens = model(ids).logits[0, -1].topk(2)
        leads.append(float(values[0] - values[1]))
        ids = torch.cat([ids, tokens[None, :1]], 1)
    return {"prompt": PROMPT, "tokens": GREEDY_TOKENS, "text": tokenizer.decode(ids[0, -GREEDY_TOKENS:]),
            "narrowestLead": round(min(leads), 4)}


def perplexity(model, ids, fp8):
    """With every matrix in bfloat16, or else with the layers' linears in E4M3 and one scale for each output."""
    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        if fp8 and isinstance(module, (torch.nn.Linear, Conv1D)) and name != "lm_head":
            inputs = 0 if isinstance(module, Conv1D) else 1
            scales = module.weight.abs().amax(inputs, keepdim=True) / 448
            module.weight.copy_((module.weight / scales).to(torch.float8_e4m3fn).float() * scales)
        elif isinstance(module, (torch.nn.Linear, Conv1D, torch.nn.Embedding)):
            module.weight.copy_(module.weight.bfloat16())
    return round(float((-logprobs(model, ids).mean()).exp()), 4)


@torch.no_grad()
def describe(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()
    ids = tokenizer((HERE / "text.txt").read_text(), return_tensors="pt").input_ids
    return {
        "model": name,
        "greedy": greedy(model, tokenizer),
        "perplexities": {"bf16": perplexity(model, ids, fp8=False), "fp8": perplexity(model, ids, fp8=True)},
        "logprobs": [round(value, 4) for value in logprobs(model, ids).tolist()],
    }


(HERE / "expected.json").write_text(json.dumps([describe(name) for name in MODELS], indent=2) + "\n")
