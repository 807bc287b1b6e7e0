"""Writes a family's fixture: a config and tensor names as transformers saves them, and its float32 logprobs.

    make.py FAMILY [KEY=JSON ...]    starts from the family's fixture if it has one, and otherwise from SMALL

Needs torch and transformers 5.17 or later. Run `npm run format` afterwards.
A fixture holds no weights: test/support/fixtures.ts computes the same ones.
"""
import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

TOKENS = 150
SMALL = dict(vocab_size=259, bos_token_id=256, eos_token_id=258, pad_token_id=None, hidden_size=256,
             intermediate_size=320, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2,
             max_position_embeddings=1024)
UNQUANTISED = re.compile(r"embed|lm_head|visual|gate\.|in_proj_(a|b|ba)\.|\.b_proj|\.[fg]_[ab]_proj")


def describe(family, name, shape):
    """[mean, step, whether FP8 checkpoints quantise it, *shape]."""
    if re.search("A_log|dt_bias", name):
        return [-1.5, 2**-3, 0, *shape]
    if "conv1d" in name:
        return [0, 2**-3, 0, *shape]
    if len(shape) == 1:
        offset = name.endswith("bias") or (family.startswith(("qwen3_next", "qwen3_5")) and "linear_attn" not in name)
        return [0 if offset else 1, 2**-4, 0, *shape]
    step = 2 ** round(np.log2(1 / (6 * shape[-1] ** 0.5)))
    return [0, 2 * step if "lm_head" in name else step, int(len(shape) == 2 and not UNQUANTISED.search(name)), *shape]


def levels(seed, count):
    """Whole numbers from -7 to 7, which E4M3 holds exactly under any power of two."""
    x = (np.arange(count, dtype=np.uint32) + np.uint32(seed * 0x3C6EF35F % 2**32)) * np.uint32(0x9E3779B1)
    x = (x ^ (x >> 15)) * np.uint32(0x2C1B3C6D)
    return ((x ^ (x >> 13)) % 15).astype(np.float32) - 7


def values(seed, mean, step, quantised, *shape):
    """Every other block of a quantised matrix is doubled, so that a misplaced scale shows."""
    tensor = step * levels(seed, np.prod(shape)).reshape(shape)
    if quantised:
        tensor *= 1 + (np.indices(shape) >> 7).sum(0) % 2
    return torch.from_numpy(mean + tensor)


def load_model(family, settings, folder):
    auto = transformers.AutoModelForImageTextToText if "text_config" in settings else transformers.AutoModelForCausalLM
    auto.from_config(transformers.AutoConfig.for_model(family, **settings)).save_pretrained(folder)
    file = folder / "model.safetensors"
    tensors = {name: describe(family, name, tensor.shape) for name, tensor in sorted(load_file(file).items())}
    save_file({name: values(seed, *tensors[name]) for seed, name in enumerate(tensors)}, file, {"format": "pt"})
    model, report = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager",
                                         output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model.eval(), tensors


@torch.no_grad()
def make(family, settings, folder):
    model, tensors = load_model(family, settings, folder)
    ids = torch.randint(256, (1, TOKENS), generator=torch.Generator().manual_seed(0))
    logprobs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    return {"config": json.loads((folder / "config.json").read_text()), "tensors": tensors, "tokens": ids[0].tolist(),
            "logprobs": [round(value, 5) for value in logprobs.tolist()]}


if __name__ == "__main__":
    family, *changes = sys.argv[1:]
    file = Path(__file__).with_name(f"{family}.json")
    settings = json.loads(file.read_text())["config"] if file.exists() else SMALL
    settings.pop("model_type", None)
    settings |= {key: json.loads(value) for key, value in (change.split("=", 1) for change in changes)}
    with tempfile.TemporaryDirectory() as folder:
        file.write_text(json.dumps(make(family, settings, Path(folder))))
