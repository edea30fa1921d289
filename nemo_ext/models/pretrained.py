"""A Hugging Face model folder, opened without its weights."""

from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from nemo_ext.config.data import Data
from nemo_ext.core.errors import UserError
from nemo_ext.data.chat import ChatEncoder
from nemo_ext.data.tokenizer import Tokenizer, first_with, load_image_processor
from nemo_ext.models.family import Family, VisionFamily
from nemo_ext.models.folders import with_bases
from nemo_ext.models.qwen2_5_vl import Qwen25VL
from nemo_ext.models.qwen2_vl import Qwen2VL
from nemo_ext.models.qwen3 import Qwen3, Qwen3Moe
from nemo_ext.models.qwen3_5 import Qwen35, Qwen35Moe
from nemo_ext.models.qwen3_vl import Qwen3VL, Qwen3VLMoe
from nemo_ext.models.smolvlm import SmolVLM, SmolVLM2
from nemo_ext.models.table import Row, Shape, expert_tensors, tensor_shapes
from nemo_ext.system.files import read_json

FAMILIES: dict[str, type[Family]] = {
    "qwen3_vl_moe": Qwen3VLMoe,
    "qwen3_vl": Qwen3VL,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_5": Qwen35,
    "qwen2_5_vl": Qwen25VL,
    "qwen2_vl": Qwen2VL,
    "smolvlm": SmolVLM2,
    "idefics3": SmolVLM,
    "qwen3_moe": Qwen3Moe,
    "qwen3": Qwen3,
}


def family_of(config: dict[str, Any]) -> type[Family]:
    """Goes by `model_type`, and raises UserError for one that is not supported."""
    model_type = config.get("model_type")
    if model_type not in FAMILIES:
        raise UserError(
            f"the model type {model_type} is not supported; these are: {', '.join(FAMILIES)}; see docs/models.md"
        )
    return FAMILIES[model_type]


class Pretrained:
    """An adapter's folder has what it has, and the rest from its base."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.folders = with_bases(self.folder, weights=False)
        self.config_folder = self.folders[-1]
        family = family_of(read_json(self.config_folder / "config.json"))
        self.family = family(transformers.AutoConfig.from_pretrained(self.config_folder, trust_remote_code=False))
        self.shape = self.family.shape

    @cached_property
    def table(self) -> list[Row]:
        """How its Hugging Face tensors correspond to Megatron's parameters."""
        return self.family.weight_table()

    @cached_property
    def tensor_shapes(self) -> dict[str, Shape]:
        """Every tensor in the weight table, by its Hugging Face name in each layer."""
        return tensor_shapes(self.table)

    @cached_property
    def expert_tensors(self) -> frozenset[str]:
        """The names of the tensors that stack a layer's experts."""
        return expert_tensors(self.table)

    @cached_property
    def fp32_tensors(self) -> frozenset[str]:
        """The names of the tensors that stay in fp32 in a bf16 model."""
        return frozenset(tensor_shapes([row for row in self.table if row.is_fp32]))

    def as_in_table(self, name: str, tensor: Tensor) -> Tensor:
        """A view of a transformers parameter in the weight table's layout, or the other way round."""
        return tensor.transpose(1, 2) if name in self.expert_tensors else tensor

    @cached_property
    def chat(self) -> ChatEncoder:
        """Loads the tokenizer on first use, and raises UserError if it has more ids than the model."""
        tokenizer = Tokenizer.load(*self.folders)
        if tokenizer.size > self.shape.vocab:
            raise UserError(f"{self.folder}: the tokenizer has {tokenizer.size} ids, the model {self.shape.vocab}")
        return self.family.chat(tokenizer)

    def chat_for(self, data: Data) -> ChatEncoder:
        """The same, with the recipe's options for the template."""
        return self.chat.with_options(data.template_options) if data.template_options else self.chat

    @property
    def vision_family(self) -> VisionFamily:
        """Its family, for code that has an image in hand."""
        if not isinstance(self.family, VisionFamily):
            raise UserError(f"{self.folder} is a text-only model, and takes no images or video")
        return self.family

    @cached_property
    def image_processor(self) -> Any:
        """The checkpoint's own, loaded on first use."""
        return load_image_processor(self.folders)

    @property
    def banned_ids(self) -> tuple[int, ...]:
        """Never sampled, and outside the softmax that RL trains."""
        return (*self.family.placeholder_ids, *range(self.chat.tokenizer.size, self.shape.vocab))

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """Every token that ends an answer: by the chat template, the tokenizer, the config or generation_config.json.

        Nothing else is taken from that last file, which some releases lack: the recipe decides sampling.
        """
        path = first_with(self.folders, "generation_config.json") / "generation_config.json"
        config = read_json(self.config_folder / "config.json")
        ids = {self.chat.end_of_turn_id, *self.chat.tokenizer.end_ids}
        for source in (read_json(path) if path.exists() else {}, config, config.get("text_config") or {}):
            listed = source.get("eos_token_id")
            ids.update(listed if isinstance(listed, list) else [listed])
        return tuple(sorted(each for each in ids if each is not None and each < self.chat.tokenizer.size))
