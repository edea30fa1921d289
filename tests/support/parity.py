"""Helpers that collect the trainer's log-probs and gradients, and compare their bf16 error with transformers'."""

from dataclasses import replace

import numpy as np
import torch

from tests.support.ranks import gradients
from tests.support.reference import relative_errors

TEMPERATURE = 0.7
COMMON = (f"rollout.temperature={TEMPERATURE}", "train.micro_batch_tokens=80", "train.bucket_mb=0.05")


def measure(trainer, worker, groups, export_to=None):
    """Returns the trainer's (log-probs, gradients) for the groups twice: with prefix sharing on, and then off.

    If `export_to` is given, the model is also exported to that folder.
    """
    (items,) = worker.algorithm.annotate(groups)
    outcomes = []
    for share in (True, False):
        trainer.planner = replace(trainer.planner, share=share)
        assert sum(len(batch.pack.members) > 0 for batches in trainer.micro_batches(items) for batch in batches) >= 4
        logprobs = trainer.logprobs(
            [item.trajectory for item in items], trainer.distribution, [item.group for item in items]
        )
        outcomes.append((torch.tensor(np.concatenate(logprobs)), gradients(trainer, worker, items)))
    if export_to:
        worker.export(export_to)
    return outcomes


def assert_within_the_bf16_bound(ours, theirs, exact):
    """Asserts that the trainer's bf16 log-probs and gradients have less than twice the error of transformers' in bf16.

    Each argument is a pair of log-probs and gradients by name. `ours` is the trainer's, `theirs` is transformers', and
    errors are measured from `exact`.
    """
    our_error, their_error = ((logprobs - exact[0]).abs().mean() for logprobs, _ in (ours, theirs))
    print(f"log-probs err by {our_error:.1e}, {our_error / their_error:.2f} times as much as transformers' bf16")
    assert our_error < 2 * their_error
    assert_gradients_within_the_bf16_bound(ours[1], theirs[1], exact[1])


def assert_gradients_within_the_bf16_bound(ours, theirs, exact):
    def flat(gradients):
        return torch.cat([gradients[name].flatten() for name in exact])

    our_error, their_error = ((flat(each) - flat(exact)).norm() / flat(exact).norm() for each in (ours, theirs))
    print(f"gradients err by {our_error:.1e}, {our_error / their_error:.2f} times as much as transformers' bf16")
    assert our_error < 2 * their_error


def assert_parity(outcomes, expected):
    """Asserts that each pair of log-probs and gradients from `measure` equals the `expected` pair, to 1e-4."""
    for logprobs, grads in outcomes:
        assert (logprobs - expected[0]).abs().max() < 1e-4
        assert grads.keys() == expected[1].keys()
        errors = relative_errors(grads, expected[1])
        assert all(error < 1e-4 for error in errors.values()), max(errors.items(), key=lambda pair: pair[1])
        print(f"log-probs {(logprobs - expected[0]).abs().max():.1e}, gradients {max(errors.values()):.1e}")
