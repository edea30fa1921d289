"""Floating-point operations in the matrix products of an update, for the tokens that are really computed."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.table import Split
from nemo_ext.packing.context import keys_seen
from nemo_ext.packing.tree import Pack


@dataclass(frozen=True)
class Work:
    """The operations of a pack's forward pass, by part. The decoder's are those of all its layers."""

    tokens: int
    patches: int
    projections: int
    mixing: int  # attention, or a recurrence
    mlp: int  # without the router
    router: int
    head: int
    tower: int
    tower_attention: int
    projector: int


class Flops:
    """Recomputation, padding and masked attention scores are left out, as is usual for model FLOPs utilisation."""

    def __init__(self, model: Pretrained, frozen: Collection[str], remembers_images: bool) -> None:
        self._shape, self._vision, self._frozen = model.shape, model.family.vision_shape, frozen
        self._is_remembered = remembers_images
        self._weights: Counter[str] = Counter()  # that one token, or in the tower one patch, is multiplied with
        for row in model.table:
            name = row.megatron[0]
            if name.startswith(("embedding.", "output_layer.")) or (".pos" in name and "embed" in name):
                continue
            size = sum(math.prod(shape) for shape in row.tensors.values() if len(shape) > 1)
            if row.split is Split.EXPERT:
                size = size // model.shape.experts * model.shape.top_k
            size *= len(row.layers) or 1
            part = model.family.part_of(name)
            if part == "decoder":
                part = "mlp" if ".mlp." in name else "projections"
            self._weights[part] += size

    def forward(self, pack: Pack) -> Work:
        """Whatever is frozen."""
        shape, vision, weights = self._shape, self._vision, self._weights
        tokens = len(pack.token_ids) - pack.padding
        seen = int(keys_seen(pack)[:tokens].sum())
        features = [image.features // image.part_count for image in pack.images for _ in range(image.part_count)]
        patches = [count * vision.patches_per_token for count in features]
        whole, windowed = vision.layers - vision.windowed_layers, vision.windowed_layers
        pairs = sum(count * (whole * count + windowed * min(count, vision.window)) for count in patches)
        return Work(
            tokens=tokens,
            patches=sum(patches),
            projections=2 * tokens * weights["projections"],
            mixing=round(sum(mixer.mixing_flops(tokens, seen) for mixer in shape.mixers)),
            mlp=2 * tokens * weights["mlp"],
            router=2 * tokens * weights["router"],
            head=2 * len(pack.target_ids) * shape.vocab * shape.hidden,
            tower=2 * sum(patches) * weights["vision"],
            tower_attention=4 * vision.hidden * pairs,
            projector=2 * sum(features) * weights["projector"],
        )

    def update(self, pack: Pack) -> int:
        """A backward pass costs twice the forward one, or as much where only inputs need gradients."""
        work = self.forward(pack)
        matrices = work.projections + work.mlp + work.head
        decoder = 3 * (matrices + work.router + work.mixing)
        if "decoder" in self._frozen:  # LoRA needs no gradient of the matrices
            decoder -= matrices
        trains_tower, trains_projector = ("vision" not in self._frozen), ("projector" not in self._frozen)
        passes = 3 if trains_tower else not self._is_remembered
        tower = passes * (work.tower + work.tower_attention)
        return decoder + tower + (1 + trains_tower + trains_projector) * work.projector
