"""The metrics of a step's episodes, or of a validation's."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from nemo_ext.config.run import Faults
from nemo_ext.envs.agents.function import AgentFailure
from nemo_ext.envs.rewards.health import RewardHealth, failure_rates
from nemo_ext.envs.rewards.score import GAVE_UP_KEY
from nemo_ext.envs.rewards.scores import Scores
from nemo_ext.envs.tools.interface import FAILURE_KINDS
from nemo_ext.rollout.endpoint.episode import AgentEpisode
from nemo_ext.rollout.episode import Played
from nemo_ext.rollout.episode_runner import ScoredGroup
from nemo_ext.rollout.source import Metrics


class EpisodeMetrics:
    """It sees every batch of a run, and so also watches the rewards' health."""

    def __init__(self, reward_names: list[str], tool_names: Sequence[str], limits: Faults) -> None:
        self._reward_names, self._tool_names = reward_names, tool_names
        self._health = RewardHealth(reward_names, limits)

    def describe(self, prefix: str, answered: Sequence[ScoredGroup]) -> Metrics:
        """Raises if too many of the rewards failed."""
        batch = [(each.example.sample.source, each.scores) for each in answered]
        self._health.check(prefix, batch)
        episodes = [episode for each in answered for episode in each.episodes]
        rewards = np.concatenate([each.rewards for each in answered])
        metrics = {
            "reward": np.nanmean(rewards),
            "reward_failures": np.isnan(rewards).sum(),
            "reward_failure_rate": np.isnan(rewards).mean(),
            "truncation_rate": np.mean([episode.truncated for episode in episodes]),
            "answer_tokens": np.mean([episode.sampled_tokens for episode in episodes]),
        }
        metrics |= {f"reward_failure_rate/{source}": rate for source, rate in failure_rates(batch).items()}
        metrics |= self._by_function([each.scores for each in answered])
        if self._tool_names:
            metrics |= tool_metrics(episodes, self._tool_names)
        if of_agents := [episode for episode in episodes if isinstance(episode, AgentEpisode)]:
            metrics |= agent_metrics(of_agents)
        return {f"{prefix}/{name}": float(value) for name, value in metrics.items()}

    def _by_function(self, groups: Sequence[Scores]) -> Metrics:
        """The mean of each function, and of each further figure that it returned."""
        columns = defaultdict(list)
        for scores in groups:
            named = dict(zip(self._reward_names, scores.values.T, strict=True))
            for name, values in (named | scores.details_by_name(self._reward_names)).items():
                columns[name].append(values)
        metrics = {"rewards_given_up": 0.0}
        for name, parts in columns.items():
            values = np.concatenate(parts)
            if name.endswith(f"/{GAVE_UP_KEY}"):
                metrics["rewards_given_up"] += np.nansum(values)
            elif not np.isnan(values).all():
                metrics[f"reward/{name}"] = np.nanmean(values)
        return metrics


def tool_metrics(episodes: Sequence[Played], names: Sequence[str]) -> Metrics:
    """Turns, and calls and failures by tool and by kind."""
    calls = [call for episode in episodes for call in episode.calls]
    made = Counter(call.name for call in calls)
    failed = Counter(call.name for call in calls if call.failure)
    kinds = Counter(call.failure for call in calls)
    metrics = {"turns": float(np.mean([len(episode.turns) for episode in episodes]))}
    for name in names:
        metrics |= {f"tools/{name}/calls": made[name], f"tools/{name}/failures": failed[name]}
    return metrics | {f"tool_failures/{kind}": kinds[kind] for kind in FAILURE_KINDS}


def agent_metrics(episodes: Sequence[AgentEpisode]) -> Metrics:
    """Replies and branches in an episode, and counts of what went wrong."""
    failures = [episode.outcome for episode in episodes if isinstance(episode.outcome, AgentFailure)]
    hangs = sum(failure.is_a_hang for failure in failures)
    return {
        "turns": float(np.mean([len(episode.turns) for episode in episodes])),
        "agent/branches": float(np.mean([len(episode.branches()) for episode in episodes])),
        "agent/errors": len(failures) - hangs,
        "agent/hangs": hangs,
        "agent/refused_requests": sum(episode.refusals for episode in episodes),
    }
