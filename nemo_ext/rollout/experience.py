"""Where a step's trajectories come from: the policy's own answers for RL, the data's for SFT."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Protocol

import numpy as np

from nemo_ext.config.schema import Recipe
from nemo_ext.data.dataset import Example, Stream
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.policy.trainer import Trainer
from nemo_ext.rewards.scoring import Rewards
from nemo_ext.rollout.agreement import require_the_same_model, unify_prompt_routes
from nemo_ext.rollout.engine import Generator, Request, Sampling, derive_seed
from nemo_ext.trajectory import TrajectoryGroup

type Metrics = dict[str, float]


class Experience(Protocol):
    def collect(self, step: int, metrics: Metrics) -> list[TrajectoryGroup]:
        """The step's groups. What there is to say about them is added to `metrics`."""

    def refit(self, version: int) -> None:
        """Catch up with the trainer's weights."""

    def hand_back(self) -> None:
        """Give the trainer any GPUs that it lent."""

    def validate(self, examples: Sequence[Example]) -> Metrics: ...


class Demonstrations:
    def __init__(self, recipe: Recipe, stream: Stream, trainer: Trainer) -> None:
        self._rows, self._stream, self._trainer = recipe.algorithm.prompts_per_step, stream, trainer

    def collect(self, step: int, metrics: Metrics) -> list[TrajectoryGroup]:
        groups = [TrajectoryGroup(example.sample.id, [example.tokens]) for example in self._stream.take(self._rows)]
        metrics |= _data_metrics(groups, self._stream)
        return groups

    def refit(self, version: int) -> None:
        """Nothing is sampled."""

    def hand_back(self) -> None:
        """Nothing was lent."""

    def validate(self, examples: Sequence[Example]) -> Metrics:
        logprobs = self._trainer.logprobs([example.tokens for example in examples], self._trainer.distribution)
        return _by_source("validation/loss", examples, [-values for values in logprobs])


class Rollouts:
    def __init__(
        self, recipe: Recipe, stream: Stream, model: Pretrained, rewards: Rewards, sampler: Generator, trainer: Trainer
    ) -> None:
        self._recipe, self._chat, self._rewards = recipe, model.chat, rewards
        self._stream, self._sampler, self._trainer = stream, sampler, trainer
        self._gap_is_checked = False
        rollout, held_out, ids = recipe.rollout, recipe.validation, (model.stop_ids, model.banned_ids)
        self._training = Sampling(rollout.max_new_tokens, *ids, rollout.temperature)
        self._validation = Sampling(
            held_out.max_new_tokens or rollout.max_new_tokens,
            *ids,
            held_out.temperature,
            held_out.top_p,
            held_out.top_k,
        )

    def collect(self, step: int, metrics: Metrics) -> list[TrajectoryGroup]:
        examples = self._stream.take(self._recipe.algorithm.prompts_per_step)
        groups, scores = self._answer(examples, self._training, self._recipe.algorithm.group_size, step)
        self.hand_back()
        metrics |= self._describe("train", groups, scores) | _data_metrics(groups, self._stream)
        if self._recipe.rollout.replay_routes:
            metrics["moe/route_disagreements"] = sum(map(unify_prompt_routes, groups))
        if not self._gap_is_checked:
            require_the_same_model(groups, self._trainer, self._recipe)
            self._gap_is_checked = True
        return groups

    def refit(self, version: int) -> None:
        self._sampler.refit(version)

    def hand_back(self) -> None:
        self._sampler.hand_back()

    def validate(self, examples: Sequence[Example]) -> Metrics:
        groups, scores = self._answer(examples, self._validation, self._recipe.validation.samples, "validation")
        return self._describe("validation", groups, scores) | _by_source(
            "validation/accuracy", examples, scores[..., 0]
        )

    def _answer(
        self, examples: Sequence[Example], sampling: Sampling, answers: int, step: int | str
    ) -> tuple[list[TrajectoryGroup], np.ndarray]:
        """The groups, and their scores as [prompts, answers, reward functions]."""
        requests = [
            Request(
                index,
                example.tokens,
                answers,
                derive_seed(self._recipe.run.seed, step, index),
                sampling,
            )
            for index, example in enumerate(examples)
        ]
        groups = [TrajectoryGroup(example.sample.id, []) for example in examples]
        scores = np.empty((len(examples), answers, len(self._rewards.names)))
        for request, completions in self._sampler.generate(requests):
            group, sample = groups[request.id], examples[request.id].sample
            for index, completion in enumerate(completions):
                group.trajectories.append(request.prompt.extended(completion))
                spoken = completion.token_ids if completion.truncated else completion.token_ids[:-1]
                response = self._chat.prefill + self._chat.tokenizer.decode(spoken.tolist())
                scores[request.id, index] = self._rewards(response, sample)
            group.rewards = (scores[request.id] * self._rewards.weights).sum(1).tolist()
        return groups, scores

    def _describe(self, prefix: str, groups: list[TrajectoryGroup], scores: np.ndarray) -> Metrics:
        trajectories = [trajectory for group in groups for trajectory in group.trajectories]
        return {
            f"{prefix}/reward": fmean(reward for group in groups for reward in group.rewards),
            f"{prefix}/truncation_rate": fmean(trajectory.truncated for trajectory in trajectories),
            f"{prefix}/answer_tokens": fmean(trajectory.target_count for trajectory in trajectories),
        } | {
            f"{prefix}/reward/{name}": float(scores[..., index].mean())
            for index, name in enumerate(self._rewards.names)
        }


def _data_metrics(groups: Sequence[TrajectoryGroup], stream: Stream) -> Metrics:
    tokens = sum(len(trajectory) for group in groups for trajectory in group.trajectories)
    return {"train/tokens": tokens, "data/set_aside": len(stream.dataset.set_aside)}


def _by_source(name: str, examples: Sequence[Example], values: Sequence[np.ndarray] | np.ndarray) -> Metrics:
    pooled = defaultdict(list)
    for example, row in zip(examples, values, strict=True):
        pooled[name].append(row)
        pooled[f"{name}/{example.sample.source}"].append(row)
    return {key: float(np.concatenate(rows).mean()) for key, rows in pooled.items()}
