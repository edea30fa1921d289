"""A pack as tensors on one rank. It travels with the call, never on a module, so recompute and pipelining see it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from nemo_ext.core.errors import RunError
from nemo_ext.models.kernels.attention import Segments
from nemo_ext.models.kernels.recurrence import Recurrence
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.vision import ImageShare, TowerMemory
from nemo_ext.packing.context import context_shard, deal_rows
from nemo_ext.packing.tree import Pack


@dataclass(frozen=True)
class Cut:
    """Which part of a row a rank has: its context-parallel shard, and under sequence parallelism a slice of that."""

    context_rank: int = 0
    context: int = 1
    tensor_rank: int = 0
    tensor: int = 1
    has_vision: bool = True


_UNCUT = Cut()


@dataclass(frozen=True)
class ModelInputs:
    """All that one forward pass needs, on the rank's device."""

    token_ids: Tensor  # [tokens]
    angles: Tensor  # [tokens, rotary size]
    segments: Segments
    recurrence: Callable[[int], Recurrence]  # given the taps of the convolution; made when a layer first asks
    target_rows: Tensor
    target_ids: Tensor
    target_places: Tensor  # which of the pack's targets those are, under context parallelism
    all_targets: int
    images: ImageShare | None
    # The rest describes this rank's part of the row under sequence parallelism.
    real_tokens: int  # before the padding
    image_rows: Tensor
    feature_rows: Tensor
    routes: Tensor | None  # [tokens, layers, top_k]
    expert_load: dict[int, Tensor] = field(default_factory=dict)  # filled in by each layer

    @classmethod
    def of(
        cls, whole: Pack, model: Pretrained, device: torch.device, cut: Cut = _UNCUT, memory: TowerMemory | None = None
    ) -> Self:
        """The part of a pack that `cut` gives this rank; by default, all of it."""

        def tensor(array: np.ndarray) -> Tensor:
            return torch.tensor(array, device=device)

        pack, target_places = context_shard(whole, cut.context_rank, cut.context)
        size = len(pack.token_ids) // cut.tensor
        start = cut.tensor_rank * size
        here = (pack.image_rows >= start) & (pack.image_rows < start + size)
        images, feature_rows = None, pack.feature_rows[here]
        if pack.images and cut.has_vision:
            rank = cut.context_rank * cut.tensor + cut.tensor_rank
            images = ImageShare(pack.images, model, rank, cut.context * cut.tensor, memory)
            feature_rows = images.places[feature_rows]
        return cls(
            token_ids=tensor(pack.token_ids),
            angles=model.family.rotary_angles(tensor(pack.positions)),
            segments=Segments.of(pack, device, is_shard=cut.context > 1),
            recurrence=cache(partial(_recurrence, whole, cut.context, device)),
            target_rows=tensor(pack.target_rows),
            target_ids=tensor(pack.target_ids),
            target_places=tensor(target_places),
            all_targets=len(whole.target_ids),
            images=images,
            real_tokens=max(len(pack.token_ids) - pack.padding - start, 0),
            image_rows=tensor(pack.image_rows[here] - start),
            feature_rows=tensor(feature_rows),
            routes=None if pack.routes is None else tensor(_checked(pack.routes[start : start + size], model)),
        )


def _recurrence(pack: Pack, context: int, device: torch.device, taps: int) -> Recurrence:
    return Recurrence(pack, taps, device, order=deal_rows(pack, context).ravel() if context > 1 else None)


def _checked(routes: np.ndarray, model: Pretrained) -> np.ndarray:
    """Megatron sizes its exchange for top_k different experts a token. With fewer, ranks hang or read stale memory."""
    ordered = np.sort(routes, axis=-1)
    is_wrong = (ordered[..., 1:] == ordered[..., :-1]).any(-1)
    is_wrong |= (ordered[..., 0] < 0) | (ordered[..., -1] >= model.shape.experts)
    if is_wrong.any():
        token, layer = np.argwhere(is_wrong)[0]
        raise RunError(
            f"a replayed route in layer {layer} is {routes[token, layer].tolist()}, but must name "
            f"{model.shape.top_k} different experts of {model.shape.experts}; the sampler's record is damaged"
        )
    return routes
