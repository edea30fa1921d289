"""Reads a LoRA adapter in PEFT's format and merges it into slices of the base model's weights."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nemo_ext.core.errors import UserError
from nemo_ext.models.dither import dithered
from nemo_ext.models.folders import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.system.files import read_json

_ADVICE = "merge it with PEFT's merge_and_unload, and name the merged model"
# The values of `init_lora_weights` that leave the base model's weights unchanged.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")
_VARIANTS = ("use_dora", "use_qalora", "fan_in_fan_out", "layer_replication", "alora_invocation_tokens")


@dataclass(frozen=True)
class _Pair:
    """The keys of one weight's LoRA matrices A and B in the adapter's file, and the scale of their product."""

    a: str
    b: str
    scale: float


class PeftAdapter:
    """A saved PEFT LoRA adapter, which can be merged into any region of the base model's tensors.

    The constructor raises UserError if the adapter is damaged, is not plain LoRA, or has a tensor that does not fit the
    model.
    """

    def __init__(self, folder: Path, model: Pretrained) -> None:
        self._file, self._model = folder / ADAPTER_WEIGHTS, model
        self._config = read_json(folder / ADAPTER_CONFIG)
        self._require_plain_lora()
        try:
            with safe_open(self._file, "pt") as file:
                self._shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise UserError(f"the adapter {self._file} is damaged: {error}") from None
        # transformers renames some tensors as it loads them, and an adapter may have either name.
        self._released = {model.family.name_in_memory(name): name for name in model.tensor_shapes}
        self._released |= {name: name for name in model.tensor_shapes}
        self._pairs: dict[str, _Pair] = {}
        self._replaced: dict[str, str] = {}  # the adapter's key for each tensor that PEFT's `modules_to_save` replaces
        for key in self._shapes:
            self._match_to_model(key)

    def applied(self, name: str, region: tuple[slice, ...], base: Tensor, dtype: torch.dtype | None) -> Tensor:
        """Returns `base`, a region of the base model's tensor `name`, with the adapter merged in.

        A tensor that the adapter does not change is returned as it is. A merged tensor is fp32, or is stochastically
        rounded to `dtype` if that is given.
        """
        if name not in self._pairs and name not in self._replaced:
            return base
        with safe_open(self._file, "pt") as file:
            if name in self._replaced:
                base = self._model.as_in_table(name, file.get_tensor(self._replaced[name]))[region].to(dtype)
            if not (pair := self._pairs.get(name)):
                return base
            a, b = file.get_tensor(pair.a).float(), file.get_tensor(pair.b).float()
        shape, (rows, *others) = self._model.tensor_shapes[name], region
        if name in self._model.expert_tensors:  # PEFT concatenates all experts along the LoRA rank's dimension
            a, b = a.unflatten(0, (shape[0], -1))[rows], b.unflatten(1, (-1, shape[0]))[:, :, rows]
            change = torch.einsum("eri,ore->eio", a, b)
        else:
            change = (b.flatten(1)[rows] @ a.flatten(1)).unflatten(1, shape[1:])
        merged = base.float() + pair.scale * change[(slice(None), *others)]
        return dithered(merged, dtype, name, region) if dtype else merged

    def _require_plain_lora(self) -> None:
        config = self._config
        unusual = [key for key in _VARIANTS if config.get(key)]
        if config.get("peft_type") != "LORA":
            unusual.append("peft_type")
        if config.get("init_lora_weights") not in _PLAIN_INITS:
            unusual.append("init_lora_weights")
        if unusual:
            key = unusual[0]
            raise UserError(
                f"the adapter in {self._file.parent} has {key}={config.get(key)}, which is not plain LoRA; {_ADVICE}"
            )

    def _match_to_model(self, key: str) -> None:
        """Records which of the model's tensors the adapter's tensor `key` changes. Raises UserError if none fits."""
        path = key.removeprefix("base_model.model.").replace(".base_layer", "")
        if path.endswith(".lora_B.weight") and key.replace(".lora_B.", ".lora_A.") in self._shapes:
            return
        if path.endswith(".lora_A.weight") and (other := key.replace(".lora_A.", ".lora_B.")) in self._shapes:
            module = path.removesuffix(".lora_A.weight")
            for candidate in (f"{module}.weight", f"{module}.gate_up_proj", f"{module}.down_proj"):
                name = self._released.get(candidate)
                if name and name not in self._pairs and (rank := self._rank(name, key, other)):
                    self._pairs[name] = _Pair(key, other, self._scale(candidate.removesuffix(".weight"), rank))
                    return
        elif (name := self._released.get(path)) and self._can_replace(name, key):
            self._replaced[name] = key
            return
        raise UserError(
            f"{self._file} has {key} {list(self._shapes[key])}, which cannot be applied to this model; {_ADVICE}"
        )

    def _rank(self, name: str, a_key: str, b_key: str) -> int | None:
        """Returns the LoRA rank of a pair of A and B matrices, or None if their shapes do not fit the tensor `name`."""
        shape, a, b = self._model.tensor_shapes[name], self._shapes[a_key], self._shapes[b_key]
        if name in self._model.expert_tensors:
            experts, inputs, outputs = shape
            return a[0] // experts if a[1:] == (inputs,) and b == (outputs, a[0]) and a[0] % experts == 0 else None
        return a[0] if a[1:] == shape[1:] and b[:2] == (shape[0], a[0]) else None

    def _scale(self, module: str, rank: int) -> float:
        """Returns a module's LoRA scale as PEFT computes it, allowing for `alpha_pattern` and rank-stabilised LoRA."""
        patterns: dict[str, Any] = self._config.get("alpha_pattern") or {}
        own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(own, self._config.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _can_replace(self, name: str, key: str) -> bool:
        """Returns whether the adapter's tensor `key` can replace the whole of the model's tensor `name`.

        The shapes must match. A tied embedding cannot be replaced: PEFT would leave the LM head unchanged, but here the
        two are one tensor.
        """
        if self._model.shape.is_tied and name.endswith("embed_tokens.weight"):
            return False
        shape = self._model.tensor_shapes[name]
        return self._shapes[key] == ((shape[0], shape[2], shape[1]) if name in self._model.expert_tensors else shape)
