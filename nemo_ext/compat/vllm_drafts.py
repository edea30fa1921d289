"""Patches of speculative decoding in vLLM's V2 model runner.

Importing this module does not import vLLM.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

NEEDED_BY = {"vllm": "==0.32.*"}


def allow_logit_bias() -> None:
    """Lets a vLLM engine that speculates take requests with a logit bias, which is how tokens are banned.

    vLLM refuses them because its V1 runner does not apply the bias at drafted positions. The V2 runner does. Call this
    in the engine's own process.
    """
    from vllm.sampling_params import SamplingParams

    SamplingParams._validate_spec_decode = lambda *_: None


def replace_rejection_sampling(accept: Callable[[Tensor, Tensor, Tensor, int], tuple[Tensor, Tensor]]) -> None:
    """Makes vLLM sample at every drafted position with its ordinary seeded sampler, and `accept` judge the drafts.

    `accept` gets the sampled tokens, the input tokens, each sequence's first row, and the most drafts that one has. It
    returns each sequence's new tokens and their number.
    """
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler

    def sample_and_accept(
        logits: Tensor,  # after the bias, the temperature, top-k and top-p
        _draft_logits: None,
        inputs: Tensor,
        starts: Tensor,
        positions: Tensor,
        _slot_of_sequence: Tensor,
        slot_of_row: Tensor,
        _place_in_sequence: Tensor,
        temperatures: Tensor,
        seeds: Tensor,
        most_drafts: int,
        *_: Any,
        use_fp64: bool,
        **__: Any,
    ) -> tuple[Tensor, Tensor]:
        options = {"apply_temperature": False, "is_drafting": False, "use_fp64": use_fp64}
        sampled = gumbel_sample(logits, slot_of_row, temperatures, seeds, positions, **options)
        return accept(sampled, inputs, starts, most_drafts)

    rejection_sampler.rejection_sample = sample_and_accept


def sample_drafts_with_the_policys_noise() -> None:
    """Makes a prediction head sample each draft with the random numbers that the policy will use at that position.

    A head that has the policy's distribution then always drafts the policy's token. vLLM would draft the likeliest
    token, which is right only as often as the policy samples that one.
    """
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
    from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

    def sample_draft(
        self: Any,
        hidden_states: Tensor,
        positions: Tensor,
        slots: Tensor,
        temperatures: Tensor,
        seeds: Tensor,
        _draft_step: Tensor,
        _draft_logits: None,
        spec_step_idx: int = 0,
    ) -> Tensor:
        logits = self.compute_draft_logits(hidden_states, spec_step_idx)
        options = {"apply_temperature": True, "is_drafting": False, "use_fp64": self.use_fp64_gumbel}
        return gumbel_sample(logits, slots, temperatures, seeds, positions, **options)

    DraftModelSpeculator.sample_draft = sample_draft


def replace_ngram_drafter(new_drafter: Callable[[int, int, int, torch.device], Any]) -> None:
    """Puts a drafter that knows each request's group in the place of vLLM's n-gram drafter.

    `new_drafter` is `SiblingDrafter`. A request names its `group` and `answer` in its sampling parameters'
    `extra_args`.
    """
    from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu.spec_decode.ngram import speculator
    from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

    class GroupSpeculator(BaseSpeculator):
        supports_mm_inputs, draft_logits = False, None

        def __init__(self, _config: Any, device: torch.device, states: Any) -> None:
            slots, most_drafts = states.max_num_reqs, states.num_speculative_steps
            self._states = states
            self._drafter = new_drafter(states.vocab_size, slots * states.max_model_len, most_drafts, device)
            self._groups_and_answers = UvaBackedTensor((slots, 2), torch.int64)
            self._drafts = torch.zeros(slots, most_drafts, dtype=torch.int64, device=device)

        def init_cudagraph_manager(self, _mode: Any) -> None:
            """Does nothing, since this drafter has no CUDA graphs."""

        def capture(self) -> None:
            """Does nothing, since this drafter has no CUDA graphs."""

        def add_requests(self, requests: list[Any]) -> None:
            for request in requests:
                given = request.sampling_params.extra_args or {}  # vLLM's own warm-up requests have none
                slot = self._states.req_id_to_index[request.req_id]
                self._groups_and_answers.np[slot] = given.get("group", -1), given.get("answer", 0)
            self._groups_and_answers.copy_to_uva()

        def propose(
            self, batch: Any, *_: Any, dummy_run: bool = False, num_speculative_tokens: int | None = None, **__: Any
        ) -> Tensor:
            drafts, states, slots = self._drafts[: batch.num_reqs], self._states, batch.idx_mapping
            if not dummy_run:
                groups, answers = self._groups_and_answers.gpu[slots].unbind(1)
                last_tokens = self._drafter.last_tokens(states.all_token_ids.gpu, slots, states.total_len.gpu[slots])
                self._drafter.record(last_tokens, groups, answers)
                self._drafter.draft(last_tokens, groups, drafts[:, :num_speculative_tokens])
            return drafts

    add_requests = GPUModelRunner.add_requests

    def add_requests_with_groups(self: Any, scheduled: Any) -> None:
        add_requests(self, scheduled)
        if scheduled.scheduled_new_reqs and isinstance(self.speculator, GroupSpeculator):
            self.speculator.add_requests(scheduled.scheduled_new_reqs)

    GPUModelRunner.add_requests = add_requests_with_groups
    speculator.NgramGPUSpeculator = GroupSpeculator


def fix_cpu_convolution_for_fewer_drafts() -> None:
    """Corrects vLLM's Gated DeltaNet on a CPU for a sequence that has fewer drafts than the most that one may have.

    The convolution's state is its last inputs followed by those of the drafts, and the next iteration reads on from the
    last accepted one. vLLM's GPU kernel aligns that state at its start. The CPU's aligns it at its end, which is the
    same only if it is full, and otherwise gives wrong logits without an error.
    """
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    def spec_forward(
        layer: Any, batch: Any, inputs: Tensor, b: Tensor, a: Tensor, convolutions: Tensor, recurrences: Tensor, *_: int
    ) -> Tensor:
        count, weight = batch.num_spec_decodes, gdn_attention._unpacked_conv_weight(layer)[:, None]
        slots, accepted = batch.spec_state_indices_tensor[:count], batch.num_accepted_tokens[:count]
        starts, outputs = batch.spec_query_start_loc[: count + 1], torch.empty_like(inputs)
        for slot, offset, (start, end) in zip(slots[:, 0], accepted - 1, pairwise(starts.tolist()), strict=True):
            state = convolutions[slot]  # [channels, tokens]
            window = torch.cat([state[:, offset : offset + weight.shape[2] - 1], inputs[start:end].T], 1)
            convolved = torch.nn.functional.conv1d(window, weight, layer.conv1d.bias, groups=len(weight))
            outputs[start:end] = torch.nn.functional.silu(convolved).T
            state[:, : window.shape[1] - 1] = window[:, 1:]
        q, k, v = (each.squeeze(0) for each in layer.rearrange_mixed_qkv(outputs))
        return gdn_attention.ops.fused_sigmoid_gating_delta_rule_update_spec_cpu(
            **{"A_log": layer.A_log, "dt_bias": layer.dt_bias, "q": q, "k": k, "v": v, "a": a, "b": b},
            initial_state_source=recurrences,
            spec_state_indices=slots.int().contiguous(),
            num_accepted_tokens=accepted.int().contiguous(),
            cu_seqlens=starts.int().contiguous(),
            use_qk_l2norm_in_kernel=True,
        )

    gdn_attention._spec_forward = spec_forward
