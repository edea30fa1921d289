"""`Learner`, the Python API with which users write their own training loop."""

from nemo_ext.learner.learner import Learner

__all__ = ["Learner"]
