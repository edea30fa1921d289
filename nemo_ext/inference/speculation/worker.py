"""Sets a vLLM worker up for speculative decoding. vLLM imports this in each worker, before it builds the model."""

from vllm.platforms import current_platform

from nemo_ext.compat import vllm_drafts
from nemo_ext.inference.speculation.siblings import SiblingDrafter
from nemo_ext.inference.speculation.verification import accept_matching_drafts
from nemo_ext.inference.vllm_receiver import WorkerExtension

vllm_drafts.replace_rejection_sampling(accept_matching_drafts)
vllm_drafts.sample_drafts_with_the_policys_noise()
vllm_drafts.replace_ngram_drafter(SiblingDrafter)
if current_platform.is_cpu():
    vllm_drafts.fix_cpu_convolution_for_fewer_drafts()


class SpeculatingWorkerExtension(WorkerExtension):
    """The worker extension of an engine that speculates. Naming it makes vLLM import this module."""
