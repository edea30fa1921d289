"""Generation with transformers' own model: each prompt is prefilled once, and its answers decode in a batch."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.initialization import no_init_weights

from nemo_ext.config.schema import Recipe
from nemo_ext.kernels.cudnn import configure_cudnn
from nemo_ext.models.inputs import ModelInputs
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.vision import TowerMemory
from nemo_ext.packing.tree import build_pack, sort_into_branches
from nemo_ext.rollout.engine import Request
from nemo_ext.rollout.group_cache import GroupCache, group_attention
from nemo_ext.rollout.refit import Receipt
from nemo_ext.rollout.sampling import sample
from nemo_ext.trajectory import Completion, Trajectory

_ATTENTION = "nemo_ext_group"


class TransformersEngine:
    """Starts without weights: they come from the first refit."""

    def __init__(self, recipe: Recipe, device: str = "cpu") -> None:
        self._pretrained, self._device = Pretrained(recipe.model.path), torch.device(device)
        self._recipe = recipe
        self._queue: deque[Request] = deque()
        self._version = -1
        configure_cudnn()
        transformers.AttentionInterface.register(_ATTENTION, group_attention)
        with no_init_weights():
            model = transformers.AutoModelForImageTextToText.from_config(
                self._pretrained.family.config,
                dtype=getattr(torch, recipe.model.dtype),
                attn_implementation={"text_config": _ATTENTION, "vision_config": "sdpa"},
            )
        model.tie_weights()
        self._tower_memory: TowerMemory | None = {} if recipe.model.keep_tower_output else None
        self._model = model.to(self._device).eval().requires_grad_(False)
        self._vision, self._decoder = self._pretrained.family.vision_of(model), model.get_decoder()
        self._chosen: list[Tensor] = []  # the last pass's experts, by layer
        if recipe.rollout.replay_routes:
            for layer in self._decoder.layers:
                layer.mlp.gate.register_forward_hook(lambda _, __, output: self._chosen.append(output[2]))

    def start_weight_update(self) -> None:
        self._receipt = Receipt(self._pretrained.buckets(self._recipe))

    def update_weights(self, update_info: dict[str, Any]) -> None:
        for chunk, rows in self._receipt.unpack(
            update_info["name"], torch.tensor(update_info["data"], device=self._device)
        ):
            name = self._pretrained.family.name_in_memory(chunk.name)
            self._pretrained.as_released(chunk.name, self._model.get_parameter(name))[chunk.start : chunk.stop] = rows
            self._receipt.loaded.add(name)

    def finish_weight_update(self) -> None:
        self._receipt.require_loaded(name for name, _ in self._model.named_parameters())

    def commit(self, version: int, checksums: list[int]) -> None:
        self._receipt.require_checksums(checksums)
        self._version = version

    @torch.inference_mode()
    def advance(self, requests: list[Request]) -> dict[int, list[Completion]]:
        self._queue.extend(requests)
        batch = [self._queue.popleft()]
        room = self._recipe.rollout.max_sequences // batch[0].answers
        while self._queue and len(batch) < room and _can_share_a_batch(self._queue[0], batch[0]):
            batch.append(self._queue.popleft())
        answers = iter(self._generate(batch))
        return {request.id: [next(answers) for _ in range(request.answers)] for request in batch}

    def _generate(self, batch: list[Request]) -> list[Completion]:
        sampling, group_size = batch[0].sampling, batch[0].answers
        limits = np.array([request.sampling.max_new_tokens for request in batch]).repeat(group_size)
        seeds = [(request.seed, answer) for request in batch for answer in range(group_size)]
        uniforms = self._tensor(np.stack([np.random.default_rng(seed).random(limits.max()) for seed in seeds]))
        token_ids, logprobs = (
            torch.zeros_like(uniforms, dtype=torch.long),
            torch.zeros_like(uniforms, dtype=torch.float),
        )
        lengths, stop_ids = self._tensor(limits), self._tensor(np.array(sampling.stop_ids, np.int64))

        cache, hidden, positions = self._prefill([request.prompt for request in batch], group_size)
        routes = _RouteLog(cache.paths, group_size, self._chosen) if self._chosen else None
        logits = self._model.lm_head(hidden).repeat_interleave(group_size, dim=0)
        positions = positions.repeat_interleave(group_size, dim=1)
        live = torch.arange(len(seeds), device=self._device)
        for step in range(limits.max()):
            token_ids[live, step], logprobs[live, step] = sample(logits, uniforms[live, step], sampling)
            lengths[live[torch.isin(token_ids[live, step], stop_ids)]] = step + 1
            live = live[lengths[live] > step + 1]
            if not len(live):
                break
            cache.begin_step(live)
            hidden = self._decoder.embed_tokens(token_ids[live, step])
            angles = self._pretrained.family.rotary_angles(positions[:, live] + step)
            logits = self._model.lm_head(self._run_layers(hidden, angles, cache))
            if routes:
                routes.add(live, self._chosen)

        rows = zip(token_ids.cpu().numpy(), logprobs.cpu().numpy(), lengths.tolist(), strict=True)
        return [
            Completion(
                ids[:length],
                values[:length],
                ids[length - 1] not in sampling.stop_ids,
                self._version,
                routes.of(slot) if routes else None,
            )
            for slot, (ids, values, length) in enumerate(rows)
        ]

    def _prefill(self, prompts: list[Trajectory], group_size: int) -> tuple[GroupCache, Tensor, Tensor]:
        """The cache, each prompt's last hidden state, and the position of its answer's first token."""
        family = self._pretrained.family
        branches = sort_into_branches(dict(enumerate(replace(p, routes=None) for p in prompts)), True, len)
        pack = build_pack(branches, family.positions, share=True)
        inputs = ModelInputs.of(pack, self._pretrained, self._device, memory=self._tower_memory)
        paths = [pack.path(index) for index in np.argsort(pack.members)]
        cache = GroupCache(inputs.segments, paths, group_size)

        hidden, deepstack = self._decoder.embed_tokens(inputs.token_ids), []
        if inputs.images:
            hidden[inputs.image_rows], *deepstack = inputs.images.features(self._vision)[inputs.feature_rows].unbind(1)
        hidden = self._run_layers(hidden, inputs.angles, cache, [(inputs.image_rows, level) for level in deepstack])
        ends = [path[-1] for path in paths]
        return cache, hidden[ends], self._tensor(pack.positions[:, ends] + 1)

    def _run_layers(
        self, hidden: Tensor, angles: Tensor, cache: GroupCache, deepstack: Sequence[tuple[Tensor, Tensor]] = ()
    ) -> Tensor:
        rotation = angles.cos()[None].to(hidden.dtype), angles.sin()[None].to(hidden.dtype)
        hidden = hidden[None]
        self._chosen.clear()
        for index, layer in enumerate(self._decoder.layers):
            hidden = layer(hidden, position_embeddings=rotation, group_cache=cache)
            if index < len(deepstack):
                hidden[0].index_add_(0, *deepstack[index])
        return self._decoder.norm(hidden[0])

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self._device)


class _RouteLog:
    """The experts that each answer's tokens went to, starting with its prompt's."""

    def __init__(self, paths: list[np.ndarray], group_size: int, chosen: list[Tensor]) -> None:
        prompts = self._stacked(chosen)
        self._parts = [[prompts[path]] for path in paths for _ in range(group_size)]

    def add(self, slots: Tensor, chosen: list[Tensor]) -> None:
        for slot, routes in zip(slots.tolist(), self._stacked(chosen), strict=True):
            self._parts[slot].append(routes[None])

    def of(self, slot: int) -> np.ndarray:
        return np.concatenate(self._parts[slot])

    @staticmethod
    def _stacked(chosen: list[Tensor]) -> np.ndarray:
        return torch.stack(chosen, dim=1).to(torch.int16).cpu().numpy()


def _can_share_a_batch(one: Request, other: Request) -> bool:
    same_sampling = replace(one.sampling, max_new_tokens=0) == replace(other.sampling, max_new_tokens=0)
    return same_sampling and one.answers == other.answers
