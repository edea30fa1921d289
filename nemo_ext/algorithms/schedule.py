"""The learning rate as a function of the step."""

import math

from nemo_ext.config.train import Train


def learning_rate(step: int, last_step: int, settings: Train) -> float:
    """Steps count from 1. The rate peaks at the end of the warm-up, or on the first step if there is none."""
    peak = max(settings.warmup_steps, 1)
    if step <= peak:
        return settings.lr * step / peak
    progress = min((step - peak) / max(last_step - peak, 1), 1)
    remaining = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    floor = settings.final_lr_fraction
    return settings.lr * (floor + (1 - floor) * remaining[settings.decay])
