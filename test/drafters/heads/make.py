"""Writes a fixture for each head: its tensors, a reply of the model's, and the head's drafts from each token of it.

The heads are put together from transformers' own decoder layers, and recompute the whole sequence for every draft.
Needs what ../../model/transformers/make.py does, whose models and weights these are. Then run `npm run format`.
"""
import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

sys.dont_write_bytecode = True
sys.path.insert(0, str(Path(__file__).parents[2] / "model" / "transformers"))
from make import COMMON, FAMILIES, describe, load_model, values  # noqa: E402

PROMPT, REPLY, DRAFTS, WIDTH = 20, 48, 3, COMMON["hidden_size"]
# So few tokens that a random head often guesses right.
ALLOWED = [3, 78, 201]
FIRST_SEED = 1000


class Tensors:
    """The head's tensors, described as the models' are."""

    def __init__(self, family):
        self.family, self.table = family, {}

    def add(self, name, *shape):
        self.table[name] = describe(self.family, name, shape)
        return values(FIRST_SEED + len(self.table) - 1, *self.table[name])

    def norm(self, name, epsilon):
        weight = self.add(f"{name}.weight", WIDTH)
        weight = weight + 1 if self.table[f"{name}.weight"][0] == 0 else weight
        return lambda x: torch.nn.functional.rms_norm(x, (WIDTH,), weight, epsilon)


def mtp(family, model, folder):
    """Returns the config, the tensors, the features of the model's output, and a step of the head."""
    tensors, deepseek = Tensors(family), family == "deepseek_v3"
    settings = FAMILIES[family].get("text_config", FAMILIES[family]) | dict(num_hidden_layers=1)
    settings |= dict(first_k_dense_replace=0) if deepseek else dict(layer_types=["full_attention"])
    config = transformers.AutoConfig.for_model(family + "_text" * ("text_config" in FAMILIES[family]), **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    layer = f"model.layers.{COMMON['num_hidden_layers']}" if deepseek else "mtp.layers.0"
    parts = ["enorm", "hnorm", "eh_proj", "shared_head.norm"]
    parts = parts if deepseek else ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"]
    enorm, hnorm, fc, final = (f"{layer if deepseek else 'mtp'}.{part}" for part in parts)
    stored = load_file(folder / "model.safetensors")
    for name, tensor in sorted(stored.items()):
        if ".layers.0." in name:
            stored[name] = tensors.add(f"{layer}.{name.split('.layers.0.')[1]}", *tensor.shape)
        elif name.endswith("model.norm.weight"):
            stored[name] = tensors.add(f"{final}.weight", WIDTH)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    block = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).model
    enorm, hnorm = (tensors.norm(name, config.rms_norm_eps) for name in (enorm, hnorm))
    fc = tensors.add(f"{fc}.weight", WIDTH, 2 * WIDTH)

    def advance(features, tokens):
        joined = torch.cat([enorm(model.get_input_embeddings()(tokens)), hnorm(features)], -1)
        output = block(inputs_embeds=(joined @ fc.T)[None], use_cache=False).last_hidden_state[0]
        return output, model.lm_head(output[-1])

    return None, tensors, lambda streams: streams[-1], advance


def eagle3(model, speculators):
    tensors, layer = Tensors("llama"), "layers.0" if speculators else "midlayer"
    settings = COMMON | dict(model_type="llama", num_hidden_layers=1, rope_theta=5e4, rms_norm_eps=1e-5)
    block = transformers.LlamaModel(transformers.AutoConfig.for_model(**settings))
    for name, module in block.layers[0].named_modules():
        if isinstance(module, torch.nn.Linear):
            rows, columns = module.weight.shape
            wide = name.endswith(("q_proj", "k_proj", "v_proj"))
            module.weight.data = tensors.add(f"{layer}.{name}.weight", rows, columns * (1 + wide))
    block.layers[0].post_attention_layernorm.weight.data = tensors.add(f"{layer}.post_attention_layernorm.weight", WIDTH)
    enorm, hnorm, final = (tensors.norm(name, 1e-5) for name in (f"{layer}.input_layernorm", f"{layer}.hidden_norm", "norm"))
    block.norm = torch.nn.Identity()
    fc, head = tensors.add("fc.weight", WIDTH, 3 * WIDTH), tensors.add("lm_head.weight", 80, WIDTH)
    table = tensors.add("embed_tokens.weight", 259, WIDTH) if speculators else model.get_input_embeddings().weight
    config, taps = settings | dict(draft_vocab_size=80), [2, 1, 0]
    if speculators:
        taps = [1, 0, 1]
        config = dict(transformer_layer_config=settings, draft_vocab_size=80, norm_before_residual=True,
                      eagle_aux_hidden_state_layer_ids=taps)

    def advance(features, tokens):
        block.layers[0].input_layernorm.forward = lambda _: torch.cat([enorm(table[tokens]), hnorm(features)], -1)[None]
        residual = hnorm(features) if speculators else features
        output = block(inputs_embeds=residual[None], use_cache=False).last_hidden_state[0]
        # Row r of the head is token 3r.
        return output, torch.full((259,), -torch.inf).index_copy(0, 3 * torch.arange(80), head @ final(output[-1]))

    return config, tensors, lambda streams: torch.cat([streams[tap] for tap in taps], -1) @ fc.T, advance


@torch.no_grad()
def make(kind, family, folder):
    model, _ = load_model(family, folder / "model")
    head = mtp(family, model, folder / "head") if kind == "mtp" else eagle3(model, kind == "speculators")
    config, tensors, features_of, advance = head
    pick = lambda logits: torch.tensor([ALLOWED[logits[ALLOWED].argmax()]])
    tokens, drafts = torch.randint(256, (PROMPT,), generator=torch.Generator().manual_seed(1)), []
    for _ in range(REPLY):
        result = model(tokens[None], output_hidden_states=True, use_cache=False)
        tokens = torch.cat([tokens, pick(result.logits[0, -1])])
        features, guessed = features_of([stream[0] for stream in result.hidden_states]), tokens[1:]
        for _ in range(DRAFTS):
            output, logits = advance(features, guessed)
            features, guessed = torch.cat([features, output[-1:]]), torch.cat([guessed, pick(logits)])
        drafts.append(guessed[-DRAFTS:].tolist())
    return {"config": config, "tensors": tensors.table, "allowed": ALLOWED, "prompt": tokens[:PROMPT].tolist(),
            "reply": tokens[PROMPT:].tolist(), "drafts": drafts}


HEADS = [("mtp", "deepseek_v3"), ("mtp", "qwen3_next"), ("mtp", "qwen3_5"), ("eagle3", "qwen3_next"),
         ("speculators", "qwen3_moe")]
for kind, family in HEADS:
    with tempfile.TemporaryDirectory() as folder:
        Path(__file__).with_name(f"{kind}-{family}.json").write_text(json.dumps(make(kind, family, Path(folder))))
