"""Builds this rank's part of the model that a recipe asks for, and loads its weights."""

from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_config import TransformerConfig

from nemo_ext.config.layout import Layout
from nemo_ext.config.schema import Recipe
from nemo_ext.models.decoder import VisionLanguageModel, architecture_settings
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.reading import WeightFiles
from nemo_ext.policy.shards import parameter_pieces


def build_model(recipe: Recipe, layout: Layout, pretrained: Pretrained, device: torch.device) -> VisionLanguageModel:
    settings = architecture_settings(pretrained.shape, getattr(torch, recipe.model.dtype))
    config = TransformerConfig(**settings | _training_settings(recipe, layout))
    model = VisionLanguageModel(config, pretrained.family, ProcessGroupCollection.use_mpu_process_groups()).to(device)
    files = WeightFiles(pretrained, recipe.model.expert_layout)
    files.load(parameter_pieces(model, pretrained), recipe.train.bucket_bytes)
    return model


def _training_settings(recipe: Recipe, layout: Layout) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "tensor_model_parallel_size": layout.tensor,
        "sequence_parallel": layout.tensor > 1,
        "expert_model_parallel_size": layout.expert,
        "pipeline_model_parallel_size": layout.pipeline,
        "perform_initialization": False,
        # Our token weights already hold the denominator, so Megatron must add gradients up and not average them.
        "calculate_per_token_loss": True,
    }
    if layout.pipeline > 1:
        stages = [["decoder"] * layers for layers in layout.stage_layers]
        stages[0].insert(0, "embedding")
        stages[-1].append("loss")
        settings["pipeline_model_parallel_layout"] = stages
    if recipe.train.recompute:
        settings |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return settings
