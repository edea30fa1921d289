"""Our model for Megatron-Bridge: a provider, and a bridge whose mappings come from the weight table.

    from megatron.bridge import AutoBridge
    from nemo_ext import bridge

    bridge.register()
    provider = AutoBridge.from_hf_pretrained("Qwen/Qwen3-VL-30B-A3B-Instruct").to_megatron_provider()

Importing this module registers nothing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from megatron.bridge.models.conversion import param_mapping
from megatron.bridge.models.conversion.mapping_registry import MegatronMappingRegistry
from megatron.bridge.models.conversion.model_bridge import MegatronModelBridge
from megatron.bridge.models.gpt_provider import GPTModelProvider
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.utils import unwrap_model
from transformers import CONFIG_MAPPING

from nemo_ext.config.train import Train
from nemo_ext.models.decoder import VisionLanguageModel, architecture_settings
from nemo_ext.models.folders import locate
from nemo_ext.models.layers import layer_settings
from nemo_ext.models.pretrained import FAMILIES, Pretrained
from nemo_ext.models.reading import WeightFiles
from nemo_ext.models.table import ExpertFiles, Row, Split

__all__ = ["Bridge", "Provider", "register"]


@dataclass
class Provider(GPTModelProvider):
    """Builds our model where Bridge would build a plain GPT."""

    hf_config: Any = None

    def provide(self, pre_process: Any = None, post_process: Any = None, vp_stage: Any = None) -> VisionLanguageModel:
        groups = self._pg_collection or ProcessGroupCollection.use_mpu_process_groups()
        return VisionLanguageModel(self, FAMILIES[self.hf_config.model_type](self.hf_config), groups, vp_stage)

    def finalize(self) -> None:
        self.sequence_parallel = self.tensor_model_parallel_size > 1  # Megatron's MoE layer insists
        self.use_cpu_initialization |= not torch.cuda.is_available()
        super().finalize()


class Bridge(MegatronModelBridge):
    """Tells Megatron-Bridge how to configure our model and where its weights come from."""

    expert_layout: str | None = None
    adapter: str | None = None

    def provider_bridge(self, hf_pretrained: Any) -> Provider:
        config = hf_pretrained.config
        shape = FAMILIES[config.model_type](config).shape
        return Provider(
            **architecture_settings(shape, config.get_text_config().dtype or torch.bfloat16),
            **layer_settings(transformer_engine=torch.cuda.is_available()),
            hf_config=config,
            vocab_size=shape.vocab,
            should_pad_vocab=True,
            share_embeddings_and_output_weights=shape.is_tied,
            position_embedding_type="none",
            # Bridge's defaults for these assume a head and a loss that we replace.
            gradient_accumulation_fusion=False,
            cross_entropy_loss_fusion=False,
            deallocate_pipeline_outputs=False,
        )

    def mapping_registry(self) -> MegatronMappingRegistry:
        family = FAMILIES[self.hf_config.model_type](self.hf_config)
        return MegatronMappingRegistry(*mappings(family.weight_table(), family.expert_files))

    def load_weights_hf_to_megatron(
        self, hf_pretrained: Any, megatron_model: Any, allowed_mismatched_params: Any = None
    ) -> Any:
        """Each rank reads its own slices. Bridge's loader would keep a stage's experts whole on every rank."""
        pretrained = Pretrained(locate(self.adapter or str(hf_pretrained.model_name_or_path)))
        models = megatron_model if isinstance(megatron_model, list) else [megatron_model]
        for model in unwrap_model(models):
            WeightFiles(pretrained, self.expert_layout).load(model.pieces(pretrained.table), Train().bucket_bytes)
        return models


def mappings(table: Sequence[Row], expert_files: ExpertFiles = ExpertFiles.INPUTS_FIRST) -> Iterator[Any]:
    """The weight table in Bridge's terms, with one mapping for each spelling of a parameter."""
    simple = {
        Split.NONE: param_mapping.ReplicatedMapping,
        Split.OUTPUTS: param_mapping.ColumnParallelMapping,
        Split.INPUTS: param_mapping.RowParallelMapping,
    }
    for row in table:
        names = list(row.tensors)
        for spelling in row.megatron:
            if row.split is Split.QKV:
                yield param_mapping.QKVMapping(spelling, *names)
            elif row.split is Split.GATED:
                yield param_mapping.GatedMLPMapping(spelling, *names)
            elif row.split is Split.EXPERT:
                yield _expert_mapping(spelling, names[0], expert_files)
            elif row.split is Split.SECTIONS:
                sections = param_mapping.GDNLinearMappingSeparate if names[1:] else param_mapping.GDNConv1dMapping
                yield sections(spelling, *names)
            else:
                yield simple[row.split](spelling, *names)


def _expert_mapping(spelling: str, name: str, files: ExpertFiles) -> Any:
    is_gated, module = "linear_fc1" in spelling, name.rpartition(".")[0]
    if files is not ExpertFiles.SINGLE:
        fused = param_mapping.FusedGatedExpertMapping if is_gated else param_mapping.FusedExpertMapping
        return fused(spelling, name, transpose_on_export=files is ExpertFiles.INPUTS_FIRST)
    if is_gated:
        return param_mapping.GatedMLPMapping(spelling, f"{module}.*.gate_proj.weight", f"{module}.*.up_proj.weight")
    return param_mapping.AutoMapping(spelling, f"{module}.*.down_proj.weight")


def register(expert_layout: str | None = None, adapter: str | None = None) -> None:
    """Make AutoBridge use our model for each of our families in this process, in place of Bridge's own.

    `adapter` is the folder of a PEFT adapter of the model that AutoBridge is given, to be merged as it loads.
    """
    Bridge.expert_layout, Bridge.adapter = expert_layout, adapter
    param_mapping.AutoMapping.register_module_type("DividedWeight", "column")
    for model_type, family in FAMILIES.items():
        source = family.auto_class()._model_mapping[CONFIG_MAPPING[model_type]]
        MegatronModelBridge.register_bridge(
            source=source, target=VisionLanguageModel, provider=Provider, model_type=model_type
        )(Bridge)
