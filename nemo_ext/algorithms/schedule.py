"""The learning-rate schedule: a linear warm-up, and then constant, linear or cosine decay."""

import math

from nemo_ext.config.train import Train


def learning_rate(step: int, last_step: int, settings: Train) -> float:
    """Returns the learning rate for a training step. Steps count from 1.

    The rate peaks at the end of the warm-up, or on the first step if there is none, and then decays until `last_step`.
    """
    start = settings.warmup_start
    peak = max(settings.warmup_steps, 1) if start is None else settings.warmup_steps + 1
    if step < peak and start is not None:
        return settings.lr * (start + (1 - start) * (step - 1) / settings.warmup_steps)
    if step <= peak:
        return settings.lr * step / peak
    progress = min((step - peak) / max(last_step - peak, 1), 1)
    remaining = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    floor = settings.final_lr_fraction
    return settings.lr * (floor + (1 - floor) * remaining[settings.decay])
