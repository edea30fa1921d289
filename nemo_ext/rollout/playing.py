"""Plays groups of episodes to their ends. Each goes at its own pace, so a slow tool holds up only its own."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial

import numpy as np

from nemo_ext.config.schema import Recipe
from nemo_ext.data.chat import ChatEncoder
from nemo_ext.data.dataset import Example
from nemo_ext.rollout.engine import Generator, Later, Request, Sampling, derive_seed
from nemo_ext.rollout.episode import Episode, Rules
from nemo_ext.tools import environment
from nemo_ext.tools.reaction import FAILURE_KINDS, Reactor
from nemo_ext.tools.toolbox import Toolbox
from nemo_ext.trajectory import Completion


class Player:
    """Constructing it checks the recipe's tools or environment."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self.toolbox = recipe, Toolbox(recipe.tools)
        self._environment = environment.Environment(recipe.tools) if recipe.tools.environment else None

    def play(
        self,
        generator: Generator,
        chat: ChatEncoder,
        examples: Sequence[Example],
        counts: Sequence[int],
        occasion: str,
        sampling: Sampling,
        finished: Callable[[int, list[Episode]], None],
    ) -> None:
        """Calls `finished` with each example's index and episodes as soon as they have all ended."""
        rules = Rules(self._recipe, chat, sampling.max_new_tokens)
        sampling = replace(sampling, max_new_tokens=rules.turn_limit(sampling.max_new_tokens))
        requests = [
            Request(index, example.tokens, count, derive_seed(self._recipe.run.seed, occasion, index), sampling, index)
            for index, (example, count) in enumerate(zip(examples, counts, strict=True))
        ]
        groups = [self._episodes(example, request, rules) for example, request in zip(examples, requests, strict=True)]
        waiting, playing = dict(enumerate(groups)), list(counts)  # by request id; by group
        ids, counting = itertools.count(len(groups)), threading.Lock()

        def advance(group: int, episode: Episode, completion: Completion, next_id: int) -> Request | None:
            if request := episode.advance(completion, next_id):
                waiting[next_id] = [episode]
                return request
            with counting:
                playing[group] -= 1
                if not playing[group]:
                    finished(group, groups[group])
            return None

        later: Later = set()
        threads = ThreadPoolExecutor(max(sum(counts), 1))  # made as needed; each tool limits its own calls
        try:
            for request, completions in generator.generate(requests, later):
                for episode, completion in zip(waiting.pop(request.id), completions, strict=True):
                    if self._recipe.tools.is_on:
                        later.add(threads.submit(advance, request.group, episode, completion, next(ids)))
                    else:
                        advance(request.group, episode, completion, next(ids))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _episodes(self, example: Example, first: Request, rules: Rules) -> list[Episode]:
        locations = example.sample.images if self._recipe.tools.is_on else []
        pictures = [cache(partial(example.finder.open, location)) for location in locations]
        return [Episode(first, index, rules, self._reactor(example), pictures) for index in range(first.answers)]

    def _reactor(self, example: Example) -> Reactor | None:
        if self._environment:
            return self._environment.for_episode(example.sample)
        return self.toolbox if self._recipe.tools.is_on else None

    def describe(self, episodes: Sequence[Episode]) -> dict[str, float]:
        if not self._recipe.tools.is_on:
            return {}
        calls = [call for episode in episodes for call in episode.calls]
        made, failed = Counter(call.name for call in calls), Counter(call.name for call in calls if call.failure)
        kinds = Counter(call.failure for call in calls)
        metrics = {"turns": float(np.mean([episode.turns for episode in episodes]))}
        for name in self.toolbox.names or [environment.NAME]:
            metrics |= {f"tools/{name}/calls": made[name], f"tools/{name}/failures": failed[name]}
        return metrics | {f"tool_failures/{kind}": kinds[kind] for kind in FAILURE_KINDS}
