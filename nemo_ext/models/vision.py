"""Divides the encoding of a micro-batch's images among ranks.

The tensor-parallel and context-parallel ranks that share a micro-batch each run the vision tower on some of its images.
The model then all-gathers the features.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from nemo_ext.core.trajectory import Image
from nemo_ext.models.pretrained import Pretrained

type TowerCache = dict[str, Tensor]  # a cache in CPU memory of a frozen vision tower's output, by image key

_PATCHES_AT_ONCE = {"cpu": 2**10, "cuda": 2**16}  # the rough size of a batch when the tower needs no gradients


class RankImages:
    """The images of a micro-batch that one rank encodes with the vision tower.

    A video is first split into the groups of frames that the tower encodes separately. Images and groups are then
    assigned, largest first, to the rank with the fewest image tokens so far.
    """

    def __init__(
        self, images: Sequence[Image], model: Pretrained, rank: int, ranks: int, memory: TowerCache | None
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
        # For each of the pack's image features, its index after all ranks' features are gathered.
        self.places = np.concatenate(
            [start + np.arange(each.features) for start, each in zip(starts, images, strict=True)]
        )

    def features(self, vision: nn.Module) -> Tensor:
        """Encodes this rank's images, and returns [image tokens, 1 + DeepStack levels, hidden].

        The first dimension is padded to the largest count on any rank, so that the results can be all-gathered.
        """
        features = self._model.vision_family.project(vision, self._tower_output(vision))
        if self._is_one_of_several:
            features = nn.functional.pad(features, (0, 0, 0, 0, 0, self._longest - len(features)))
        return features

    def _tower_output(self, vision: nn.Module) -> Tensor:
        """Returns the vision tower's output for this rank's images, using and filling the cache if there is one."""
        device = next(vision.parameters()).device
        if self._memory is None:
            return self._run_tower(vision, self.images, device)
        if new := list({image.key: image for image in self.images if image.key not in self._memory}.values()):
            outputs = self._run_tower(vision, new, device).cpu().split([image.features for image in new])
            self._memory.update(zip((image.key for image in new), outputs, strict=True))
        return torch.cat([self._memory[image.key].to(device) for image in self.images])

    def _run_tower(self, vision: nn.Module, images: Sequence[Image], device: torch.device) -> Tensor:
        """Runs the vision tower on the images, in batches of bounded size if it needs no gradients."""
        family, processor = self._model.vision_family, self._model.image_processor
        patches = np.cumsum([image.features for image in images]) * family.vision_shape.patches_per_token
        # If a backward pass follows, all activations are kept anyway, so smaller batches would save no memory.
        is_training = torch.is_grad_enabled() and next(vision.parameters()).requires_grad
        parts = (patches - 1) // _PATCHES_AT_ONCE[device.type] * (not is_training)
        outputs = []
        for part in np.unique(parts):
            inputs = family.vision_inputs(processor, [images[index] for index in np.flatnonzero(parts == part)])
            outputs.append(family.run_tower(vision, {name: value.to(device) for name, value in inputs.items()}))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]
