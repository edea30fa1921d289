"""Has prompts answered, and each group rewarded as soon as it is finished."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nemo_ext.config.schema import Recipe
from nemo_ext.data.dataset import Example
from nemo_ext.experience.source import Metrics, by_source
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.rewards.functions import Problem, Response
from nemo_ext.rewards.health import RewardHealth
from nemo_ext.rewards.pool import Rewards
from nemo_ext.rollout.engine import Generator, Request, Sampling, derive_seed
from nemo_ext.trajectory import Completion, Trajectory, TrajectoryGroup


@dataclass(frozen=True)
class Answered:
    example: Example
    trajectories: list[Trajectory]
    scores: np.ndarray  # [answers, reward functions]; NaN where one failed
    rewards: np.ndarray  # [answers]: the weighted sum
    failures: Sequence[str] = ()

    def group(self) -> TrajectoryGroup:
        """An answer whose reward failed is left out: it is not known to be wrong."""
        kept = np.flatnonzero(~np.isnan(self.rewards))
        return TrajectoryGroup(
            self.example.sample.id, [self.trajectories[index] for index in kept], self.rewards[kept].tolist()
        )


class Answerer:
    def __init__(self, recipe: Recipe, model: Pretrained, rewards: Rewards, generator: Generator) -> None:
        self._recipe, self._chat, self.rewards, self.generator = recipe, model.chat, rewards, generator
        self._health = RewardHealth(rewards.names)
        rollout, held_out, ids = recipe.rollout, recipe.validation, (model.stop_ids, model.banned_ids)
        self._training = Sampling(rollout.max_new_tokens, *ids, rollout.temperature)
        self._validation = Sampling(
            held_out.max_new_tokens or rollout.max_new_tokens,
            *ids,
            held_out.temperature,
            held_out.top_p,
            held_out.top_k,
        )

    def answer(
        self, examples: Sequence[Example], counts: Sequence[int], occasion: str, sampling: Sampling | None = None
    ) -> list[Answered]:
        """`counts` says how many answers each prompt gets. Different occasions get different seeds."""
        sampling = sampling or self._training
        requests = [
            Request(index, example.tokens, count, derive_seed(self._recipe.run.seed, occasion, index), sampling)
            for index, (example, count) in enumerate(zip(examples, counts, strict=True))
        ]
        pending = {}
        for request, completions in self.generator.generate(requests):
            scores = self.rewards.submit(
                _problem(examples[request.id], sampling), list(map(self._response, completions))
            )
            pending[request.id] = [request.prompt.extended(completion) for completion in completions], scores
        answered = []
        for index, example in enumerate(examples):
            trajectories, scores = pending[index]
            values, failures = scores.result().values, scores.result().failures
            answered.append(Answered(example, trajectories, values, (values * self.rewards.weights).sum(1), failures))
        return answered

    def validate(self, examples: Sequence[Example]) -> Metrics:
        answered = self.answer(
            examples, [self._recipe.validation.samples] * len(examples), "validation", self._validation
        )
        first_scores = [np.nan_to_num(each.scores[:, 0]) for each in answered]
        return self.describe("validation", answered) | by_source("validation/accuracy", examples, first_scores)

    def describe(self, prefix: str, answered: Sequence[Answered]) -> Metrics:
        """The metrics of a whole step or validation. Raises if most of its rewards failed."""
        values = np.concatenate([each.scores for each in answered])
        self._health.check(values, [failure for each in answered for failure in each.failures])
        trajectories = [trajectory for each in answered for trajectory in each.trajectories]
        rewards = np.concatenate([each.rewards for each in answered])
        scores = np.nanmean(values, axis=0)
        metrics = {
            "reward": np.nanmean(rewards),
            "reward_failures": np.isnan(rewards).sum(),
            "truncation_rate": np.mean([trajectory.truncated for trajectory in trajectories]),
            "answer_tokens": np.mean([trajectory.target_count for trajectory in trajectories]),
        } | {f"reward/{name}": score for name, score in zip(self.rewards.names, scores, strict=True)}
        return {f"{prefix}/{name}": float(value) for name, value in metrics.items()}

    def _response(self, completion: Completion) -> Response:
        """With whatever the template wrote on the model's behalf, such as an opening <think>."""
        spoken = completion.token_ids if completion.truncated else completion.token_ids[:-1]
        text = self._chat.prefill + self._chat.tokenizer.decode(spoken.tolist())
        return Response(text, len(completion.token_ids), bool(completion.truncated))


def _problem(example: Example, sampling: Sampling) -> Problem:
    sample = example.sample
    messages = [{"role": message.role, "content": message.text} for message in sample.messages]
    return Problem(sample.id, sample.source, sample.answer, sample.row, messages, sampling.max_new_tokens)
