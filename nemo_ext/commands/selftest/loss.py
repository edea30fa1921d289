"""Checks the kernels that compute log-probs and the loss from hidden states against a float64 reference."""

import torch
from torch import Tensor

from nemo_ext.algorithms.choice import algorithm_for
from nemo_ext.commands.selftest.check import Check, within
from nemo_ext.config.algorithm import AlgorithmSettings
from nemo_ext.core.token_columns import ADVANTAGES, ANSWER_INDEX, LOSS_WEIGHTS, OLD_LOGPROBS
from nemo_ext.models.kernels.choice import loss_kernels
from nemo_ext.models.kernels.logprobs import SoftmaxSettings, target_logprobs

_TEMPERATURE = 0.7


def loss_errors(
    name: str, lengths: list[int], width: int, vocab: int, dtype: torch.dtype, settings: AlgorithmSettings
) -> dict[str, float]:
    """Returns the relative errors of the loss kernels `name` against a float64 reference, on random inputs.

    The log-probs, the entropy, the loss and both gradients are compared. `lengths` gives each answer's tokens, and
    `width` is the hidden size. The last tenth of the vocabulary is banned from the softmax.
    """
    device, tokens, allowed = "cuda" if torch.cuda.is_available() else "cpu", sum(lengths), vocab - vocab // 10
    torch.manual_seed(tokens)
    inputs = [torch.randn(tokens, width), torch.randn(vocab, width) * 2 / width**0.5]
    ours = [tensor.to(device, dtype).requires_grad_() for tensor in inputs]
    exact = [tensor.detach().double().requires_grad_() for tensor in ours]
    ids, answer = torch.randint(allowed, (tokens,)).to(device), torch.tensor(lengths).to(device)
    answer = torch.arange(len(lengths), device=device).repeat_interleave(answer)

    reference = torch.distributions.Categorical(logits=(exact[0] @ exact[1].T)[:, :allowed] / _TEMPERATURE)
    wanted = reference.log_prob(ids), reference.entropy()
    # Shift the old log-probs per answer and per token, so that some importance ratios fall outside the clip range.
    drift = 0.2 * torch.randn(len(lengths), device=device)[answer] + 0.3 * torch.randn(tokens, device=device)
    targets = {
        ANSWER_INDEX: answer,
        LOSS_WEIGHTS: torch.rand(tokens, device=device),
        ADVANTAGES: torch.randn(len(lengths), device=device)[answer],
        OLD_LOGPROBS: wanted[0].detach().float() + drift,
    }
    kernels, softmax = loss_kernels(name), SoftmaxSettings(_TEMPERATURE, torch.arange(allowed, vocab, device=device))
    got = target_logprobs(ours[0], ours[1], ids, softmax, kernels.head)
    algorithm = algorithm_for(settings, max(lengths))
    losses = algorithm.loss(*got, targets, kernels.objective)[0], algorithm.loss(*wanted, targets)[0]
    for loss in losses:
        loss.backward()

    def error(actual: Tensor | None, expected: Tensor | None) -> float:
        assert actual is not None and expected is not None
        return float((actual.detach() - expected.detach()).norm() / expected.detach().norm().clamp(min=1e-12))

    return {
        "log-probs": error(got[0], wanted[0]),
        "entropy": error(got[1], wanted[1]),
        "loss": error(*losses),
        "hidden gradient": error(ours[0].grad, exact[0].grad),
        "weight gradient": error(ours[1].grad, exact[1].grad),
    }


def check_loss(part: str, name: str) -> Check:
    """Checks the loss kernels `name` under GRPO and GSPO. Triton's are checked at a released model's sizes."""
    dtype, limit = (torch.bfloat16, 1e-2) if name == "triton" else (torch.float32, 1e-4)
    width, vocab = (2048, 151_936) if name == "triton" else (64, 5000)
    errors: dict[str, tuple[float, float]] = {}
    for algorithm in (
        AlgorithmSettings(name="grpo", entropy_coef=0.1),
        AlgorithmSettings(name="gspo", clip_low=0.2, clip_high=0.2),
    ):
        found = loss_errors(name, [1, 130, 1500, 47, 300], width, vocab, dtype, algorithm)
        errors[algorithm.name] = float(torch.tensor(list(found.values())).max()), limit
    return within(part, errors)
