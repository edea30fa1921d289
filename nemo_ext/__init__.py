"""Reinforcement learning and SFT for mixture-of-experts vision-language models."""

__version__ = "0.1.0.dev0"
