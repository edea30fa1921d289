"""The keys of on-policy distillation."""

from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from nemo_ext.config.section import Section


class TeacherParallel(Section):
    """How the teacher is split over the trainer's GPUs."""

    tensor: PositiveInt = 1
    """As `parallel.tensor`."""
    pipeline: PositiveInt = 1
    """As `parallel.pipeline`."""
    expert: PositiveInt = 1
    """As `parallel.expert`."""
    context: PositiveInt = 1
    """As `parallel.context`."""


class Teacher(Section):
    """A second model, which scores the policy's answers."""

    path: str | None = None
    """A Hugging Face folder or hub name. It must have the policy's vocabulary and image grid."""
    weight: NonNegativeFloat = 1.0
    """Of its term, beside the task's advantage. At 0 it is only there for your own loss, and for the metric."""
    top_k: NonNegativeInt = 32
    """The term is the forward KL over this many likeliest tokens, or at 0 the reverse KL on the sampled one."""
    parallel: TeacherParallel = TeacherParallel()
    expert_layout: Literal["released", "transformers"] | None = None
    """As `model.expert_layout`."""
