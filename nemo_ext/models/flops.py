"""Floating-point operations in the matrix products of an update, for the tokens that are really computed."""

import math
from collections import Counter
from collections.abc import Collection

from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.table import Split
from nemo_ext.packing.context import keys_seen
from nemo_ext.packing.tree import Pack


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
            self._weights[model.family.part_of(name)] += size * (model.shape.layers if "*" in name else 1)

    def update(self, pack: Pack) -> int:
        """A backward pass costs twice the forward one, or as much where only inputs need gradients."""
        shape, vision, weights = self._shape, self._vision, self._weights
        tokens = len(pack.token_ids) - pack.padding
        attention = 2 * shape.layers * shape.heads * shape.head_size * int(keys_seen(pack)[:tokens].sum())
        head = len(pack.target_ids) * shape.vocab * shape.hidden
        decoder = 3 * (tokens * (weights["decoder"] + weights["router"]) + attention + head)
        if "decoder" in self._frozen:  # LoRA needs no gradient of the matrices, so that is not counted as useful
            decoder -= tokens * weights["decoder"] + head

        patches = [image.features * vision.patches_per_token for image in pack.images]
        whole, windowed = vision.layers - vision.windowed_layers, vision.windowed_layers
        pairs = sum(count * (whole * count + windowed * min(count, vision.window)) for count in patches)
        tower = sum(patches) * weights["vision"] + 2 * vision.hidden * pairs
        projector = sum(image.features for image in pack.images) * weights["projector"]
        trains_tower, trains_projector = ("vision" not in self._frozen), ("projector" not in self._frozen)
        passes = 3 if trains_tower else not self._is_remembered
        return 2 * (decoder + passes * tower + (1 + trains_tower + trains_projector) * projector)
