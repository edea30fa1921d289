"""The released models' dimensions, so that their recipes can be planned offline."""

from typing import Any


def _config(hidden: int, layers: int, heads: int, expert_width: int) -> dict[str, Any]:
    text = {"hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": heads, "vocab_size": 151936}
    text |= {"num_key_value_heads": 4, "head_dim": 128}
    text |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": expert_width}
    vision = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": hidden}
    return {"model_type": "qwen3_vl_moe", "tie_word_embeddings": False, "text_config": text, "vision_config": vision}


_SIZES = {"30B-A3B": _config(2048, 48, 32, 768), "235B-A22B": _config(4096, 94, 64, 1536)}
RELEASED = {
    f"Qwen/Qwen3-VL-{size}-{kind}": config for size, config in _SIZES.items() for kind in ("Instruct", "Thinking")
}
