"""A stand-in for DeepEP's `Buffer`, over gloo, so that Megatron's own code for DeepEP can run on a CPU."""

import torch
import torch.distributed as dist
from megatron.core.transformer.moe import fused_a2a, token_dispatcher

from tests.image.stand_ins.binding import calls


def install():
    """Gives Megatron the names that it defines only if DeepEP is there when it is imported."""
    vars(fused_a2a).update(get_buffer=lambda group, size: _Buffer(group), EventHandle=_Event, EventOverlap=_Event)
    vars(token_dispatcher).update(
        fused_dispatch=lambda x, *rest, **streams: fused_a2a.FusedDispatch.apply(x.contiguous(), *rest, True, True),
        fused_combine=lambda *given, **streams: fused_a2a.FusedCombine.apply(*given, True, True),
        set_deepep_num_sms=lambda count: None,
    )


class _Event:
    def __init__(self, event=None):
        pass

    def current_stream_wait(self):
        pass


class _Buffer:
    """Sends a token once to each rank that has any of its experts, and takes only the dtypes that DeepEP does."""

    def __init__(self, group):
        self._group = group

    def get_dispatch_layout(self, topk_idx, num_experts, **streams):
        assert topk_idx.dtype == torch.int64 and topk_idx.is_contiguous()
        ranks = self._group.size()
        is_in_rank = (topk_idx[:, :, None] // (num_experts // ranks) == torch.arange(ranks)).any(1)
        return is_in_rank.sum(0), None, topk_idx.flatten().bincount(minlength=num_experts), is_in_rank, _Event()

    def dispatch(self, x, handle=None, topk_idx=None, topk_weights=None, **layout):
        calls["deep_ep"] += 1
        assert x.dtype == torch.bfloat16 and x.ndim == 2 and x.is_contiguous()
        if handle:
            rows, sent, received, _ = handle
            return self._exchange(x[rows], sent, received), None, None, None, None, _Event()
        assert topk_weights.dtype == torch.float32 and topk_weights.is_contiguous()
        rows, counts = layout["is_token_in_rank"].T.nonzero()[:, 1], layout["num_tokens_per_rank"]
        sent, received = counts.tolist(), self._exchange(counts, *[[1] * len(counts)] * 2).tolist()
        tokens, experts, weights = (self._exchange(each[rows], sent, received) for each in (x, topk_idx, topk_weights))
        own = len(layout["num_tokens_per_expert"]) // self._group.size()
        is_own = experts // own == self._group.rank()
        load = (experts[is_own] % own).bincount(minlength=own).tolist()
        return (
            tokens,
            (experts % own).where(is_own, -1),
            weights * is_own,
            load,
            (rows, sent, received, len(x)),
            _Event(),
        )

    def combine(self, x, handle, topk_weights=None, **streams):
        assert x.dtype == torch.bfloat16 and x.ndim == 2 and x.is_contiguous()
        rows, sent, received, tokens = handle

        def summed(parts):
            total = torch.zeros(tokens, parts.shape[1])
            return total.index_add(0, rows, self._exchange(parts, received, sent).float()).to(parts.dtype)

        return summed(x), None if topk_weights is None else summed(topk_weights), _Event()

    def _exchange(self, rows, sent, received):
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=self._group)
        return arrived
