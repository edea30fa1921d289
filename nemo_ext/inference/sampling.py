"""Chooses next tokens from logits, for the transformers engine."""

import torch
from torch import Tensor

from nemo_ext.inference.engine import Sampling


def sample(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Each row's token and its log-prob. A row's own uniform number decides, whatever else is in the batch."""
    logits = logits.float()
    logits.index_fill_(1, torch.tensor(sampling.banned_ids, dtype=torch.long, device=logits.device), -torch.inf)
    if sampling.temperature == 0:
        logprobs, tokens = logits.log_softmax(1).max(1)
        return tokens, logprobs
    logits /= sampling.temperature
    if 0 < sampling.top_k < logits.shape[1]:
        logits.masked_fill_(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        probabilities, order = logits.softmax(1).sort(descending=True)
        beyond = probabilities.cumsum(1) - probabilities >= sampling.top_p
        logits.masked_fill_(beyond.scatter(1, order, beyond), -torch.inf)
    logprobs = logits.log_softmax(1)
    # In fp32 a running sum near 1 would swallow the rare tokens of a large vocabulary.
    cumulative = logprobs.exp().cumsum(1, dtype=torch.float64)
    tokens = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    tokens.clamp_(max=logits.shape[1] - 1)  # only a row of NaN is beyond, and the engine reports its log-prob
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]
