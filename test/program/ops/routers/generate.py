"""Writes expected.json: the experts that transformers' routers pick for fixed logits, and their weights.

Needs torch and transformers. Run it from anywhere, then `npm run format`.
"""
import json
from pathlib import Path

import torch
from transformers import AutoConfig
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2TopkRouter
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearTopkRouter
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextTopKRouter

TOKENS = 12
V2 = dict(num_attention_heads=8, num_experts_per_tok=6)
ROUTERS = {
    "Qwen3-MoE": ("qwen3_moe", Qwen3MoeTopKRouter, 128, dict(num_experts=128, norm_topk_prob=True)),
    "Qwen3-Next": ("qwen3_next", Qwen3NextTopKRouter, 512, {}),
    "DeepSeek-V2-Lite": ("deepseek_v2", DeepseekV2TopkRouter, 64, V2),
    "DeepSeek-V2": ("deepseek_v2", DeepseekV2TopkRouter, 160, V2 | dict(
        n_routed_experts=160, topk_method="group_limited_greedy", n_group=8, topk_group=3, routed_scaling_factor=16.0)),
    "DeepSeek-V3": ("deepseek_v3", DeepseekV3TopkRouter, 256, {}),
    "Kimi-Linear": ("kimi_linear", KimiLinearTopkRouter, 256, {}),
}


def scattered(first: int, count: int):
    """From -4 to 4, and exact in FP32. routers.ts has the same formula."""
    index = torch.arange(first, first + count)
    return ((index * index * 7919 + index * 104729) % 65521 / 8192 - 4).float()


@torch.no_grad()
def picks(model_type: str, router_type, experts: int, settings: dict) -> list:
    router = router_type(AutoConfig.for_model(model_type, hidden_size=experts, **settings))
    router.weight.copy_(torch.eye(experts))
    if hasattr(router, "e_score_correction_bias"):
        router.e_score_correction_bias.copy_(scattered(0, experts) / 16)
    _, weights, indices = router(scattered(experts, TOKENS * experts).view(TOKENS, experts))
    return [" ".join(f"{expert}:{weight:.5g}" for expert, weight in sorted(zip(*row)))
            for row in zip(indices.tolist(), weights.tolist())]


expected = {name: picks(*router) for name, router in ROUTERS.items()}
Path(__file__).with_name("expected.json").write_text(json.dumps(expected, indent=2) + "\n")
