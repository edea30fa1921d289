"""Converts NeMo-RL's GRPO and SFT recipes into nemo-ext recipes."""
