"""A pack as tensors on one rank. It travels with the call, never on a module, so recompute and pipelining see it."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from nemo_ext.kernels.attention import Segments
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.packing.tree import Pack


@dataclass(frozen=True)
class ModelInputs:
    token_ids: Tensor  # [tokens]
    angles: Tensor  # [tokens, head size]
    segments: Segments
    target_rows: Tensor
    target_ids: Tensor
    vision: dict[str, Tensor] | None  # the tower's arguments
    # The rest describes this rank's part of the row under sequence parallelism.
    real_tokens: int  # before the padding
    image_rows: Tensor
    feature_rows: Tensor
    routes: Tensor | None  # [tokens, layers, top_k]
    expert_load: dict[int, Tensor] = field(default_factory=dict)  # filled in by each layer

    @classmethod
    def of(
        cls, pack: Pack, model: Pretrained, device: torch.device, *, part: int = 0, parts: int = 1, vision: bool = True
    ) -> Self:
        def tensor(array: np.ndarray) -> Tensor:
            return torch.tensor(array, device=device)

        size = len(pack.token_ids) // parts
        start = part * size
        here = (pack.image_rows >= start) & (pack.image_rows < start + size)
        pictures = None
        if vision and pack.images:
            pictures = model.family.vision_inputs(model.image_processor, pack.images)
            pictures = {name: value.to(device) for name, value in pictures.items()}
        return cls(
            token_ids=tensor(pack.token_ids),
            angles=model.family.rotary_angles(tensor(pack.positions)),
            segments=Segments.of(pack, device),
            target_rows=tensor(pack.target_rows),
            target_ids=tensor(pack.target_ids),
            vision=pictures,
            real_tokens=max(len(pack.token_ids) - pack.padding - start, 0),
            image_rows=tensor(pack.image_rows[here] - start),
            feature_rows=tensor(pack.feature_rows[here]),
            routes=None if pack.routes is None else tensor(pack.routes[start : start + size]),
        )
