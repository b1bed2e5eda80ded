"""Current families, tiny but as their makers publish them: with their kinds of layer, wrappers and extra tensors."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support import tiny
from unbroken.models.build.meta_model import Architecture, expert_layers, language_model, layer_types

_TEXT = {"vocab_size": tiny.VOCABULARY + 5, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEXT |= {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "initializer_range": 0.1}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 256}
_SLIDING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "router_aux_loss_coef": 0.5}
_QWEN_EXPERTS = _ROUTED | {"num_experts": 6, "shared_expert_intermediate_size": 16}
_LOCAL_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
_GROUPED_EXPERTS = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
_GROUPED_EXPERTS |= {"moe_intermediate_size": 16}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 1, 1]}}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 12}
_INDEXED = {"layer_types": ["linear_attention", "indexed_attention"], "hc_count": 2, "hc_lowrank": 8}
_INDEXED |= {"indexer_n_heads": 16, "indexer_head_dim": 8, "indexer_budget": 12, "indexer_compress_ratio": 4}
_GEMMA4 = {"num_hidden_layers": 4, "layer_types": _SLIDING["layer_types"] * 2, "sliding_window": 7}
_GEMMA4 |= {"global_head_dim": 16, "num_kv_shared_layers": 2, "final_logit_softcapping": 3.0}
_GEMMA4 |= {"vocab_size_per_layer_input": _TEXT["vocab_size"], "hidden_size_per_layer_input": 8}
_GEMMA4 |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
_LLAMA4 = {"num_local_experts": 4, "intermediate_size_mlp": 48, "no_rope_layer_interval": 2}
_LLAMA4 |= {"attention_chunk_size": 8, "floor_scale": 5}
_NEMOTRON = {"layers_block_type": ["linear_attention", "mlp", "full_attention", "moe"], "num_hidden_layers": 4}
_NEMOTRON |= {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 8}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.0, 2.0, 3.0, 4.0]}

TEXTS = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 7},
    "mixtral": _LOCAL_EXPERTS,
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": _QWEN_EXPERTS,
    "qwen3_next": _DELTA | _QWEN_EXPERTS,
    "qwen3_5": _DELTA,
    "qwen3_5_moe": _DELTA | _QWEN_EXPERTS,
    "qwen4": _DELTA | _INDEXED | _MROPE,
    "qwen3_vl": _MROPE,
    "gemma2": _SLIDING | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "gemma3": _SLIDING,
    "gemma4": _GEMMA4,
    "mistral3": {"model_type": "mistral", "sliding_window": None},
    "llama4": _LLAMA4,
    "gpt_oss": _SLIDING | _LOCAL_EXPERTS,
    "phi3": {"original_max_position_embeddings": 128, "rope_parameters": _LONG_ROPE},
    "deepseek_v3": _LATENT | _GROUPED_EXPERTS | {"first_k_dense_replace": 1, "num_key_value_heads": 4},
    "glm4_moe": _GROUPED_EXPERTS,
    "olmo3": _SLIDING,
    "smollm3": {"no_rope_layer_interval": 2},
    "cohere2": _SLIDING | {"logit_scale": 0.3},
    "minimax_m2": _LOCAL_EXPERTS,
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "granitemoehybrid": _MAMBA
    | _LOCAL_EXPERTS
    | {"layer_types": _DELTA["layer_types"], "shared_intermediate_size": 16, "logits_scaling": 2.0},
    "nemotron_h": _NEMOTRON | _GROUPED_EXPERTS | {"moe_shared_expert_intermediate_size": 16},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5, "embedding_multiplier": 2.0},
}

_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_PATCHES = _TOWER | {"image_size": 28, "patch_size": 14}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"num_position_embeddings": 16, "patch_size": 4}
WRAPPERS = {
    **{family: {"vision_config": _QWEN_TOWER} for family in ("qwen3_5", "qwen3_5_moe", "qwen4")},
    "qwen3_vl": {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]}},
    "gemma3": {"vision_config": _PATCHES, "mm_tokens_per_image": 4},
    "gemma4": {
        "vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
        "audio_config": _TOWER | {"output_proj_dims": 16},
    },
    "mistral3": {"vision_config": _PATCHES | {"model_type": "pixtral", "head_dim": 8}},
    "llama4": {
        "vision_config": _PATCHES
        | dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 16)
    },
}
# Heads that predict further tokens, which transformers does not build.
_UNUSED = dict.fromkeys(["qwen3_next", "qwen3_5", "qwen3_5_moe", "nemotron_h"], "mtp.fc.weight")
_UNUSED |= dict.fromkeys(["deepseek_v3", "glm4_moe"], "model.layers.2.eh_proj.weight")
PROCESSOR = "preprocessor_config.json"


def config(family, **changes):
    text = json.loads(json.dumps(_TEXT | TEXTS[family] | changes))
    if family in WRAPPERS:
        return AutoConfig.for_model(family, text_config=text, **json.loads(json.dumps(WRAPPERS[family])))
    return AutoConfig.for_model(family, **text)


def auto_class(family):
    return AutoModelForImageTextToText if family in WRAPPERS else AutoModelForCausalLM


def model(family, **changes):
    torch.manual_seed(0)
    return auto_class(family).from_config(config(family, **changes), attn_implementation="eager")


def save(family, folder, **changes):
    model(family, **changes).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    if family in _UNUSED:
        tensors = load_file(folder / "model.safetensors") | {_UNUSED[family]: torch.randn(32, 64).bfloat16()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if family in WRAPPERS:
        (folder / PROCESSOR).write_text(json.dumps({"size": {"height": 28, "width": 28}}))
    return folder


def load(family, folder):
    return auto_class(family).from_pretrained(folder, attn_implementation="eager")


def is_beside_the_text(key):
    return any(word in key for word in ("vis", "audio", "projector", "mtp.", "eh_proj"))


def table():
    """The docs' table, from the layers that each family's model has."""
    having = {}
    for family in TEXTS:
        built = Architecture(config(family)).meta_model()
        text = language_model(built)
        names = " ".join(name for name, _ in text.named_parameters())
        types = set(layer_types(text.config))
        kinds = {
            "sliding windows": "sliding_attention" in types
            or (types == {None} and TEXTS[family].get("sliding_window")),
            "soft caps": getattr(text.config, "attn_logit_softcapping", None),
            "sinks": ".sinks" in names,
            "chunks": "chunked_attention" in types,
            "latent keys": ".kv_b_proj" in names,
            "an indexer": ".indexer" in names,
            "linear attention": ".linear_attn" in names,
            "Mamba": ".D " in names,
            "short convolutions": "conv" in types,
            "experts": expert_layers(text),
            "other modalities": text is not built,
        }
        for kind in [kind for kind, present in kinds.items() if present] or ["nothing else"]:
            having.setdefault(kind, []).append(f"`{family}`")
    rows = "".join(f"| {kind} | {', '.join(names)} |\n" for kind, names in having.items())
    return f"| Besides full attention | `model_type` |\n|---|---|\n{rows}"
