"""Writes a fixture for each family: a config and tensor names as transformers saves them, and its float32 logprobs.

Needs torch and transformers 5.17 or later. Pass names to write only those, then run `npm run format`.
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
COMMON = dict(vocab_size=259, bos_token_id=256, eos_token_id=258, pad_token_id=None, hidden_size=256,
              intermediate_size=320, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2,
              max_position_embeddings=1024)
EXPERTS = dict(num_experts=6, num_experts_per_tok=2, moe_intermediate_size=192)
LATENT = dict(num_key_value_heads=4, first_k_dense_replace=1, moe_intermediate_size=64, num_experts_per_tok=3)
GROUPS = dict(n_routed_experts=8, n_group=4, topk_group=2)
YARN = dict(rope_type="yarn", rope_theta=1e4, factor=8.0, original_max_position_embeddings=128)
HYBRID = dict(num_hidden_layers=3, layer_types=["linear_attention", "full_attention", "linear_attention"])
DELTA = HYBRID | dict(linear_num_key_heads=2, linear_num_value_heads=4)
NARROW_DELTA = DELTA | dict(linear_num_value_heads=6, linear_key_head_dim=32, linear_value_head_dim=32, head_dim=128)
SHARED = dict(shared_expert_intermediate_size=192)
VISION = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=1, out_hidden_size=256, patch_size=2,
              num_position_embeddings=4)
FAMILIES = {
    "qwen3_moe": COMMON | EXPERTS | dict(head_dim=64, norm_topk_prob=True),
    "deepseek_v2": COMMON | LATENT | GROUPS | dict(q_lora_rank=None, topk_method="group_limited_greedy",
                                                  routed_scaling_factor=1.5,
                                                  rope_parameters=YARN | dict(mscale=0.707, mscale_all_dim=0.707)),
    "deepseek_v3": COMMON | LATENT | GROUPS | dict(q_lora_rank=192,
                                                  rope_parameters=YARN | dict(mscale=1.0, mscale_all_dim=1.0)),
    "qwen3_next": COMMON | EXPERTS | SHARED | DELTA,
    "qwen3_5": dict(text_config=COMMON | DELTA, vision_config=VISION),
    "qwen3_5_moe": dict(text_config=COMMON | EXPERTS | SHARED | NARROW_DELTA, vision_config=VISION),
    "kimi_linear": COMMON | LATENT | HYBRID | dict(num_local_experts=6, linear_num_heads=4),
}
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


def load_model(family, folder):
    settings = FAMILIES[family]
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
def make(family, folder):
    model, tensors = load_model(family, folder)
    ids = torch.randint(256, (1, TOKENS), generator=torch.Generator().manual_seed(0))
    logprobs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    return {"config": json.loads((folder / "config.json").read_text()), "tensors": tensors, "tokens": ids[0].tolist(),
            "logprobs": [round(value, 5) for value in logprobs.tolist()]}


if __name__ == "__main__":
    for family in sys.argv[1:] or FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            Path(__file__).with_name(f"{family}.json").write_text(json.dumps(make(family, Path(folder))))
