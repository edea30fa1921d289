"""Builds this rank's part of the model that a recipe asks for, and loads its weights."""

from pathlib import Path
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_config import TransformerConfig

from nemo_ext.compat.megatron_on_cpu import adapt_megatron, cuda_tensor_methods
from nemo_ext.config.layout import Layout
from nemo_ext.config.model import Model
from nemo_ext.config.parts import TrainerSettings
from nemo_ext.config.schema import Train
from nemo_ext.errors import UserError
from nemo_ext.models.decoder import VisionLanguageModel, architecture_settings
from nemo_ext.models.folders import with_bases
from nemo_ext.models.layers import layer_settings
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.reading import WeightFiles
from nemo_ext.requirements import uses_transformer_engine


def build_model(
    settings: TrainerSettings, layout: Layout, pretrained: Pretrained, device: torch.device
) -> VisionLanguageModel:
    """The process groups must already exist."""
    config = architecture_settings(pretrained.shape, getattr(torch, settings.model.dtype))
    config |= layer_settings(uses_transformer_engine(settings.model, settings.cluster))
    config |= _training_settings(settings.train, layout)
    if settings.model.provider == "bridge":
        return _through_bridge(settings.model, config)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    with cuda_tensor_methods():
        model = VisionLanguageModel(TransformerConfig(**config), pretrained.family, groups).to(device)
    files = WeightFiles(pretrained, settings.model.expert_layout)
    files.load(model.pieces(pretrained.table), settings.train.bucket_bytes)
    return model


def describe_backends(settings: TrainerSettings, model: VisionLanguageModel) -> str:
    """One line for the log, naming the implementations that the model was built with."""
    layer = model.decoder.layers[0]
    attention = layer.self_attention.core_attention.backend
    mlp, kernel = getattr(layer.mlp, "experts", layer.mlp), getattr(attention, "__name__", type(attention).__name__)
    return (
        f"{settings.model.provider} provider, {model.config.transformer_impl} layers, "
        f"{type(mlp).__name__}, {kernel} attention, {settings.kernels} loss"
    )


def _through_bridge(settings: Model, config: dict[str, Any]) -> VisionLanguageModel:
    try:
        from megatron.bridge import AutoBridge

        from nemo_ext import bridge
    except ImportError as error:
        raise UserError(
            f"Megatron-Bridge is installed but does not import: {error}. containers/install.sh installs all that it "
            "needs; model.provider=direct builds the same model without it"
        ) from None
    adapt_megatron()
    *adapters, base = map(str, with_bases(Path(settings.path), weights=True))
    bridge.register(settings.expert_layout, adapter=adapters[0] if adapters else None)
    provider = AutoBridge.from_hf_pretrained(base).to_megatron_provider()
    for name, value in config.items():
        setattr(provider, name, value)
    provider.finalize()
    with cuda_tensor_methods():
        (model,) = provider.provide_distributed_model(wrap_with_ddp=False, mixed_precision_wrapper=None)
    return model


def _training_settings(train: Train, layout: Layout) -> dict[str, Any]:
    config: dict[str, Any] = {
        "tensor_model_parallel_size": layout.tensor,
        "sequence_parallel": layout.tensor > 1,
        "context_parallel_size": layout.context,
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
        config["pipeline_model_parallel_layout"] = stages
    if train.recompute:
        config |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return config
