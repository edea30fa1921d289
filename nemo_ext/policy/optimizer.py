"""Megatron's data-parallel wrapper and distributed AdamW, with fp32 gradients and master weights."""

import math

from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32
from megatron.core.tensor_parallel import set_defaults_if_not_set_tensor_model_parallel_attributes

from nemo_ext.config.schema import Train
from nemo_ext.models.decoder import VisionLanguageModel
from nemo_ext.policy.cpu_adapter import cuda_type_names


class Optimizer:
    def __init__(self, model: VisionLanguageModel, settings: Train) -> None:
        self._settings = settings
        for parameter in model.parameters():
            set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
        self.ddp = DistributedDataParallel(model.config, ddp_config, model)
        model.config.finalize_model_grads_func = finalize_model_grads
        config = OptimizerConfig(
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            adam_beta1=settings.betas[0],
            adam_beta2=settings.betas[1],
            adam_eps=settings.eps,
            bf16=model.config.bf16,
            params_dtype=model.config.params_dtype,
            use_distributed_optimizer=True,
        )
        with cuda_type_names():
            self.megatron = get_megatron_optimizer(config, [self.ddp])

    def zero_grad(self) -> None:
        self.ddp.zero_grad_buffer()
        self.megatron.zero_grad()

    def step(self, lr: float) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, nothing changes."""
        self.megatron.prepare_grads()
        norm = self.megatron.get_grad_norm()
        if not math.isfinite(norm):
            return float(norm)
        parameters = [parameter for group in self.megatron.param_groups for parameter in group["params"]]
        if self._settings.max_grad_norm and parameters:
            clip_grad_by_total_norm_fp32(parameters, self._settings.max_grad_norm, norm)
        for group in self.megatron.param_groups:
            group["lr"], group["weight_decay"] = lr, self._settings.weight_decay * group["wd_mult"]
        self.megatron.step_with_ready_grads()
        return float(norm)
