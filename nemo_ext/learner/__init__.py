"""The Python API for a loop of the user's own."""

from nemo_ext.learner.learner import Learner

__all__ = ["Learner"]
