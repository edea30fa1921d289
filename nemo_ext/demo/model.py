"""A Qwen3-VL-MoE with a small vocabulary of its own, so that nothing has to be downloaded."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers

from nemo_ext.demo.colours import COLOURS, QUESTION
from nemo_ext.models.tiny import write_tiny_model
from nemo_ext.models.writing import write_json

_PLACEHOLDERS = {
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
}


def write_demo_model(
    folder: Path, seed: int = 0, text_config: dict[str, Any] | None = None, tokens: Sequence[str] = ()
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        _write_side_files(Path(scratch), tokens)
        write_tiny_model(folder, like=Path(scratch), seed=seed, text_config=text_config)


def _write_side_files(folder: Path, tokens: Sequence[str]) -> None:
    # Byte-level, so any text can be encoded; the task's own words are single tokens.
    words = [QUESTION, *COLOURS, "system", "user", "assistant"]
    controls = ["<|im_start|>", "<|im_end|>", *_PLACEHOLDERS.values()]
    tokenizer = transformers.Qwen2Tokenizer().train_new_from_iterator(
        words, vocab_size=1000, new_special_tokens=controls, show_progress=False
    )
    tokenizer.add_tokens(["<answer>", "</answer>", "<think>", "</think>", *tokens])
    tokenizer.eos_token = "<|im_end|>"
    tokenizer.chat_template = (Path(__file__).parent / "chat_template.jinja").read_text(encoding="utf-8")
    tokenizer.save_pretrained(folder)

    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    rope = {"rope_type": "default", "mrope_interleaved": True}
    text = {"model_type": "qwen3_vl_moe_text", "vocab_size": len(tokenizer), "rope_theta": 10000, "rope_scaling": rope}
    geometry = {"patch_size": 16, "temporal_patch_size": 2}
    config = {
        "architectures": ["Qwen3VLMoeForConditionalGeneration"],
        "model_type": "qwen3_vl_moe",
        "tie_word_embeddings": False,
        "text_config": text | {"eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": 32768},
        "vision_config": geometry | {"spatial_merge_size": 2},
    } | {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in _PLACEHOLDERS.items()}
    processor = geometry | {
        "processor_class": "Qwen3VLProcessor",
        "merge_size": 2,
        "size": {"shortest_edge": 32 * 32, "longest_edge": 512 * 512},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", ends)
    write_json(folder / "preprocessor_config.json", processor | {"image_processor_type": "Qwen2VLImageProcessor"})
    write_json(folder / "video_preprocessor_config.json", processor | {"video_processor_type": "Qwen3VLVideoProcessor"})
