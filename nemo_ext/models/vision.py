"""One rank's share of a pack's images. Ranks that hold the same row each encode some, and exchange the features."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from nemo_ext.core.trajectory import Image
from nemo_ext.models.pretrained import Pretrained

type TowerMemory = dict[str, Tensor]  # a frozen tower's output for each image, on the host

_PATCHES_AT_ONCE = {"cpu": 2**10, "cuda": 2**16}


class ImageShare:
    """Deals out the images and the parts of videos, largest first, each to the rank with the fewest features so far."""

    def __init__(
        self, images: Sequence[Image], model: Pretrained, rank: int, ranks: int, memory: TowerMemory | None
    ) -> None:
        self._model, self._memory, self._is_one_of_several = model, memory, ranks > 1
        images = [part for image in images for part in image.parts()]
        loads, starts, owners = np.zeros(ranks, np.int64), np.empty(len(images), np.int64), np.empty(len(images), int)
        largest_first = sorted(range(len(images)), key=lambda index: -images[index].features)
        for index in largest_first:
            owners[index] = loads.argmin()
            starts[index] = loads[owners[index]]
            loads[owners[index]] += images[index].features
        # A rank without an image encodes a blank, so that every rank's backward pass has the same collectives.
        self.images = [images[index] for index in largest_first if owners[index] == rank]
        self.images = self.images or [model.vision_family.smallest_image()]
        self._longest = int(loads.max())
        starts += owners * self._longest
        # For each of the pack's features, its place once all shares are gathered.
        self.places = np.concatenate(
            [start + np.arange(each.features) for start, each in zip(starts, images, strict=True)]
        )

    def features(self, vision: nn.Module) -> Tensor:
        """[tokens of the longest share, 1 + DeepStack levels, hidden]"""
        features = self._model.vision_family.project(vision, self._tower_output(vision))
        if self._is_one_of_several:
            features = nn.functional.pad(features, (0, 0, 0, 0, 0, self._longest - len(features)))
        return features

    def _tower_output(self, vision: nn.Module) -> Tensor:
        device = next(vision.parameters()).device
        if self._memory is None:
            return self._run_tower(vision, self.images, device)
        if new := list({image.key: image for image in self.images if image.key not in self._memory}.values()):
            outputs = self._run_tower(vision, new, device).cpu().split([image.features for image in new])
            self._memory.update(zip((image.key for image in new), outputs, strict=True))
        return torch.cat([self._memory[image.key].to(device) for image in self.images])

    def _run_tower(self, vision: nn.Module, images: Sequence[Image], device: torch.device) -> Tensor:
        family, processor = self._model.vision_family, self._model.image_processor
        patches = np.cumsum([image.features for image in images]) * family.vision_shape.patches_per_token
        # With a backward pass to come, every activation is kept however they are grouped.
        is_training = torch.is_grad_enabled() and next(vision.parameters()).requires_grad
        parts = (patches - 1) // _PATCHES_AT_ONCE[device.type] * (not is_training)
        outputs = []
        for part in np.unique(parts):
            inputs = family.vision_inputs(processor, [images[index] for index in np.flatnonzero(parts == part)])
            outputs.append(family.run_tower(vision, {name: value.to(device) for name, value in inputs.items()}))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]
