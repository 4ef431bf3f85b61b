"""Shrinking a transformers config. A field that no rule knows keeps its value, and the caller tries the result."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

VOCABULARY, FIRST_WORD = 131, 40  # special tokens lie below the first word
_DEPTH = r"(.*_)?(n_layer|layers|depth|num_blocks)"
_WORDS = r"(.*_)?vocab_size(_per_layer_input)?|n_words"
_WIDTHS = "hidden_size|hidden_dim|d_model|n_embd|emb_dim|embed_dim|embedding_size|embedding_dim|width|proj_dim"
# The first pattern that matches a field gives the most that it may be.
_SIZES = {
    _WORDS: VOCABULARY,
    r"hidden_size_per_layer_input|.*_rank|.*_lora_dim|rank": 16,
    r"(qk_)?(rope|nope)_head_dim|rotary_dim": 8,
    r"(.*_)?(head_dim|head_size|d_head|d_kv|kv_channels|dim_head|headdim)": 16,
    r".*(n_?groups?|topk_group|num_expert_groups?|o_groups)": 1,
    r"mamba_n(um)?_heads": 4,
    r".*(heads?|head_num|n_head_kv)(_.*)?": 2,
    r".*(experts_per_tok(en)?|top_?k(_experts)?|moe_k|num_selected_experts|active_experts)": 2,
    r".*shared_experts?": 1,
    r".*(_experts|num_experts|expert_num)": 4,
    r".*(intermediate|ffn|d_ff|d_inner|n_inner|dim_ff|mlp_dim|feed_?forward|dff|mlp_hidden|d_ssm).*": 64,
    r".*(d_state|state_size|state_dim|chunk_size|chunk_length|sliding_window|window_size)": 8,
    rf"(.*_)?({_WIDTHS})(_.*)?|dim|projection_dim|(.*_)?(in|out)put_dim|d_embed": 32,
    r".*(max_position_embeddings|n_positions|max_seq_len|n_ctx|max_target_positions)": 256,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index|attn_layer_offset|expert_layer_offset": 1,
    r"attn_layer_period|expert_layer_period|full_attention_interval": 2,
    r"num_nextn_predict_layers|num_mtp_layers": 0,
}
_MAY_BE_UNSET = r".*(_experts|experts_per_tok|n_group|topk_group)|moe_intermediate_size|head_dim|num_key_value_heads"
_NOT_PASSED = ("transformers_version", "model_type", "per_layer_config", "quantization_config", "dtype")


@dataclass(frozen=True)
class Variant:
    depth: int = 2
    picks_layers: bool = True  # one of each kind from the lists of layers; otherwise the constructor makes new lists
    keeps_heads: bool = False
    keeps_widths: bool = False


# The smallest first.
VARIANTS = (
    Variant(),
    Variant(picks_layers=False),
    Variant(4, picks_layers=False),
    Variant(keeps_heads=True),
    Variant(8, picks_layers=False),
    Variant(1000),
    Variant(keeps_widths=True),
    Variant(4, picks_layers=False, keeps_widths=True),
)


def shrunk(config: Any, variant: Variant, pinned: Mapping[str, Mapping[str, Any]], ids: dict[int, int]) -> Any:
    """`pinned` has fields for each model type, and `ids` collects the new numbers of special tokens."""
    fields = {key: value for key, value in config.to_dict().items() if key not in _NOT_PASSED and key[0] != "_"}
    depths = {
        key: value
        for key, value in fields.items()
        if type(value) is int and re.fullmatch(_DEPTH, key) and not re.search("dense|mtp|nextn|shared", key)
    }
    full = fields.get("num_hidden_layers", max(depths.values(), default=0))
    per_layer = {
        key: value
        for key, value in fields.items()
        if isinstance(value, list | tuple)
        and len(value) > 4
        and (len(value) == full or re.search("layers?_(block_)?types?$", key))
    }
    shares = any("shared_layers" in key and value for key, value in fields.items())
    kept = _one_of_each_kind(per_layer, shares) if variant.picks_layers and variant.depth < (full or 0) else None
    new = {}
    for key, value in fields.items():
        if isinstance(value, dict) and isinstance(child := getattr(config, key, None), PreTrainedConfig):
            new[key] = shrunk(child, variant, pinned, ids)
        elif key in depths:
            new[key] = min(value, len(kept) if kept else variant.depth)
        elif key in per_layer:
            if variant.picks_layers:
                new[key] = [_field(key, value[at], fields, variant, ids) for at in kept or range(len(value))]
        elif "shared_layers" in key and value and variant.depth < (full or 0):
            new[key] = len(kept or ()) // 2
        else:
            new[key] = _field(key, value, fields, variant, ids)
    if "qk_rope_head_dim" in new and not (variant.keeps_heads or variant.keeps_widths):  # made from the others
        new = {key: value for key, value in new.items() if key not in ("head_dim", "qk_head_dim")}
    if variant.keeps_heads and "head_dim" not in fields and "hidden_size" in new and fields.get("num_attention_heads"):
        new["hidden_size"] = fields["hidden_size"] // fields["num_attention_heads"] * new["num_attention_heads"]
    if new.get("pad_token_id", 0) is None:
        new["pad_token_id"] = 0
    if new.get("decoder_start_token_id", None if new.get("is_encoder_decoder") else 0) is None:
        new["decoder_start_token_id"] = 0
    return type(config)(**{**new, **pinned.get(config.model_type, {})})


def _one_of_each_kind(per_layer: dict[str, Any], twice: bool) -> list[int]:
    """Lists of numbers count only if they have few values: some give each layer its own."""
    columns = [column for column in per_layer.values() if len(set(map(repr, column))) <= 4] or list(per_layer.values())
    kinds = list(map(repr, zip(*columns, strict=False)))
    kept = sorted({kinds.index(kind) for kind in kinds})[:8]
    return kept * (2 if len(kept) == 1 or twice else 1)


def _field(key: str, value: Any, fields: dict[str, Any], variant: Variant, ids: dict[int, int]) -> Any:
    if re.search(r"token_(id|index)s?$", key):
        if isinstance(value, list):
            return [_field(key, each, fields, variant, ids) for each in value]
        return ids.setdefault(value, 4 + len(ids) % (FIRST_WORD - 4)) if type(value) is int and value >= 4 else value
    if key == "image_size" and type(value) is int and type(fields.get("patch_size")) is int:
        return 4 * fields["patch_size"]
    if key == "deepstack_visual_indexes":
        return [0]
    if key == "vision_feature_layer" and isinstance(value, list):
        return [min(layer, index % 2) for index, layer in enumerate(value)]
    if key == "output_router_logits":
        return variant.picks_layers
    is_of_heads = re.search("head_dim|rotary_dim|^rope_", key)
    if (variant.keeps_widths and not re.fullmatch(rf"{_WORDS}|.*_experts|.*intermediate.*", key)) or (
        variant.keeps_heads and is_of_heads
    ):
        return value
    if isinstance(value, dict) and "mrope_section" in value:
        pairs = int(8 * value.get("partial_rotary_factor", 1))
        return {**value, "mrope_section": [pairs // 4, pairs // 4, pairs - pairs // 4 * 2]}
    size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), None)
    if type(value) is int and size is not None:
        return min(value, size)
    return size if value is None and re.fullmatch(_MAY_BE_UNSET, key) else value
