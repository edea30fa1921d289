from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from nemo_ext.config.layout import DecoderShape
from nemo_ext.errors import UserError
from nemo_ext.models.family import Family, VisionShape
from nemo_ext.models.qwen3_vl.positions import interleaved_axes, mrope_positions
from nemo_ext.models.table import Row, decoder_rows, vision_rows
from nemo_ext.trajectory import Image, Trajectory


class PatchEmbedding(nn.Module):
    """A Conv3d whose kernel covers its whole input is a linear layer, which has far faster kernels."""

    def __init__(self, convolution: nn.Conv3d) -> None:
        super().__init__()
        self.proj = convolution

    def forward(self, patches: Tensor) -> Tensor:
        return F.linear(patches.to(self.proj.weight.dtype), self.proj.weight.flatten(1), self.proj.bias)


class Qwen3VLMoe(Family):
    projector_prefixes = ("merger.", "deepstack_merger_list.")

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        text = config.text_config
        unsupported = {
            "tie_word_embeddings": config.tie_word_embeddings,
            "attention_bias": text.attention_bias,
            "mlp_only_layers": text.mlp_only_layers,
            "decoder_sparse_step": text.decoder_sparse_step != 1,
            "hidden_act": text.hidden_act != "silu",
            "rope_type": text.rope_parameters["rope_type"] != "default",
        }
        if keys := [key for key, is_set in unsupported.items() if is_set]:
            raise UserError(f"the model's config.json has a value of {', '.join(keys)} that is not supported")
        self.shape = DecoderShape(
            layers=text.num_hidden_layers,
            hidden=text.hidden_size,
            heads=text.num_attention_heads,
            kv_heads=text.num_key_value_heads,
            head_size=getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads,
            experts=text.num_experts,
            top_k=text.num_experts_per_tok,
            expert_width=text.moe_intermediate_size,
            vocab=text.vocab_size,
            norm_eps=text.rms_norm_eps,
            deepstack_levels=len(config.vision_config.deepstack_visual_indexes),
        )
        vision = config.vision_config
        patches = vision.spatial_merge_size**2
        self.vision_shape = VisionShape(
            vision.depth, vision.hidden_size, vision.intermediate_size, patches, patches * vision.patch_size**2
        )
        self.image_token_id = config.image_token_id
        self.placeholder_ids = tuple(
            getattr(config, f"{name}_token_id") for name in ("image", "video", "vision_start", "vision_end")
        )

    def positions(self, trajectory: Trajectory) -> np.ndarray:
        return mrope_positions(trajectory)

    def rotary_angles(self, positions: Tensor) -> Tensor:
        rope, size = self.config.text_config.rope_parameters, self.shape.head_size
        frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
        axes = interleaved_axes(size // 2, rope.get("mrope_section", [24, 20, 20]))
        return (positions[axes].T.float() * frequencies.to(positions.device)).repeat(1, 2)

    def build_vision(self) -> nn.Module:
        return self._with_linear_patches(transformers.AutoModel.from_config(self.config.vision_config))

    def vision_of(self, model: Any) -> nn.Module:
        return self._with_linear_patches(model.model.visual)

    @staticmethod
    def _with_linear_patches(vision: Any) -> nn.Module:
        vision.patch_embed = PatchEmbedding(vision.patch_embed.proj)
        return vision

    def vision_inputs(self, processor: Any, images: Sequence[Image]) -> dict[str, Tensor]:
        pictures = [torch.tensor(image.pixels).permute(2, 0, 1) for image in images]
        patches = processor(pictures, do_resize=False, input_data_format="channels_first", return_tensors="pt")
        return {"hidden_states": patches["pixel_values"], "grid_thw": patches["image_grid_thw"]}

    def run_tower(self, vision: Any, inputs: dict[str, Tensor]) -> Tensor:
        mergers = vision.merger, vision.deepstack_merger_list
        vision.merger, vision.deepstack_merger_list = nn.Identity(), nn.ModuleList(nn.Identity() for _ in mergers[1])
        try:
            output = vision(**inputs)
        finally:
            vision.merger, vision.deepstack_merger_list = mergers
        levels = [output.pooler_output, *output.deepstack_features]
        return torch.stack([level.unflatten(0, (-1, self.vision_shape.patches_per_token)) for level in levels], dim=1)

    def project(self, vision: Any, states: Tensor) -> Tensor:
        levels = zip((vision.merger, *vision.deepstack_merger_list), states.unbind(1), strict=True)
        return torch.stack([merger(level.contiguous().flatten(0, 1)) for merger, level in levels], dim=1)

    def vllm_processor_options(self, max_pixels: int) -> dict[str, Any]:
        # Rounding up to whole tokens can take an image a little past the limit.
        return {"do_resize": False, "size": {"shortest_edge": 1, "longest_edge": max_pixels * 5 // 4}}

    def weight_table(self) -> list[Row]:
        with torch.device("meta"):
            vision = self.build_vision()
        return vision_rows(vision, "model.visual.") + decoder_rows(self.shape, "model.language_model.")

    @staticmethod
    def shrink(config: dict[str, Any]) -> None:
        # vLLM wants heads of 32 and widths in multiples of 32. Expert matrices must not be square.
        text = config["text_config"]
        text.pop("num_local_experts", None)
        text |= {"num_hidden_layers": 4, "hidden_size": 128, "intermediate_size": 256}
        text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "norm_topk_prob": True}
        (text.get("rope_parameters") or text["rope_scaling"])["mrope_section"] = [6, 5, 5]
        vision = config["vision_config"]
        vision |= {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 128}
        vision |= {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 64}
