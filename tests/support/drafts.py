"""Helpers for the tests of speculative decoding in real vLLM."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import count

import numpy as np
import torch

from nemo_ext.inference.engine import Request, Usage
from nemo_ext.inference.interface import Seed
from tests.support.batches import Sampled
from tests.support.refit import refit

# One or two sequences get 3 drafts each, three get 2, four get 1, and five get none.
SETTINGS = (
    "rollout.engine=vllm rollout.replay_routes=true data.max_tokens=100 rollout.max_new_tokens=40 "
    "rollout.max_sequences=5 rollout.draft_budget=9"
).split()
UNDRAFTED = 5
_numbers = count(1)


def wake_with(engine, weights, version=0):
    engine.wake_up("weights")
    refit(engine, engine.recipe, weights, version)
    engine.wake_up("kv_cache")


def new_group(prompt, sampling, answers):
    """Returns the requests of a new group. Every group has the same seeds."""
    group = next(_numbers)
    return [Request(next(_numbers), prompt, sampling, Seed(2, index), group=group) for index in range(answers)]


def again(request, **settings):
    return replace(request, id=next(_numbers), sampling=replace(request.sampling, **settings))


def sample(engine, requests):
    """Returns the answers, and the tokens that a sequence gained in a mean iteration."""
    sampled, usage, finished = Sampled(requests), Usage(), 0
    while finished < len(requests):
        sampled.add(progress := engine.advance([] if usage.iterations else requests))
        usage.add(progress.usage)
        finished += len(progress.outputs)
    return sampled.finish(engine), usage.tokens / usage.sequence_iterations


def sample_across_a_refit(engine, requests, weights):
    """Returns answers that are paused after three iterations, and go on after a sleep with `weights` as version 1."""
    sampled = Sampled(requests)
    for new in (requests, [], []):
        sampled.add(engine.advance(new, 0))
    sampled.add(engine.pause())
    engine.sleep()
    wake_with(engine, weights, version=1)
    return sampled.finish(engine)


def tokens_of(answers):
    return [answer.token_ids[answer.is_target].tolist() for answer in answers]


def route_versions(answer):
    """Returns the version of the weights that chose the experts of each token. The prompt's are the first."""
    versions = answer.columns["weight_versions"]
    return np.concatenate([np.zeros(len(answer) - len(versions) - 1, int), versions])


def deviation(answers, reference, sampling):
    """Returns by how many standard deviations the answers differ from independent samples of the reference model.

    Two sums over the tokens are compared with their exact means and variances, and the worse one counts. The log-prob
    shows a wrong temperature, or a head's guess that was let through. Whether a token is the one that most often
    followed its predecessor shows copying, which leaves the log-prob as it is.
    """
    excess, variance, followers = torch.zeros(2).double(), torch.zeros(2).double(), defaultdict(Counter)
    for answer in answers:
        places = answer.is_target.nonzero()[0]
        with torch.no_grad():
            logits = reference.logits(answer, torch.tensor(places - 1)).double() / sampling.temperature
        logits[:, list(sampling.banned_ids)] = -1e4
        for place, logprobs in zip(places, logits.log_softmax(1), strict=True):
            token, seen = answer.token_ids[place], followers[answer.token_ids[place - 1]]
            values = torch.stack([logprobs, torch.zeros_like(logprobs)])
            values[1, [each for each, _ in seen.most_common(1)]] = 1
            means = values @ logprobs.exp()
            excess += values[:, token] - means
            variance += values**2 @ logprobs.exp() - means**2
            seen[token] += 1
    return float((excess.abs() / variance.sqrt()).max())
