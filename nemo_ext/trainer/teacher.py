"""The driver's handle on the ranks that run the teacher model in distillation. They share the trainer's GPUs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nemo_ext.algorithms.batch import TrainingItem
from nemo_ext.config.component_settings import TrainerSettings
from nemo_ext.config.layout import Layout
from nemo_ext.core.token_columns import TEACHER_LOGPROBS, TEACHER_TOP_IDS, TEACHER_TOP_LOGPROBS
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.packing.planner import Planner
from nemo_ext.runtime.handles import Team
from nemo_ext.trainer.micro_batch import Distribution
from nemo_ext.trainer.rank import Rank
from nemo_ext.trainer.scoring import score_packs


class TeacherRanks:
    """Scores the policy's trajectories with a distillation teacher, whose ranks share the trainer's GPUs.

    The teacher's weights are offloaded to CPU memory, except during `annotate`.
    """

    def __init__(self, ranks: Team[Rank], settings: TrainerSettings, layout: Layout, model: Pretrained) -> None:
        """Takes the processes that run the distillation teacher, and offloads their weights to CPU memory.

        They must have built their model. `settings` are the teacher's own, not the policy's.
        """
        self._ranks, self._layout = ranks, layout
        self._planner = Planner.for_trainer(model.family.positions, settings.train, layout)
        # Only the vocabulary's padding is banned. A text-only policy may sample the teacher's image placeholders.
        padding = tuple(set(model.banned_ids) - set(model.family.placeholder_ids))
        self._distribution = Distribution(settings.temperature, padding, settings.teacher.top_k)
        ranks.call(Rank.offload_weights)

    def annotate(self, items: Sequence[TrainingItem], banned_ids: Sequence[int]) -> None:
        """Scores trajectories with the distillation teacher, and stores the results in each item's `columns`.

        The results are the log-probs of the tokens that carry loss, and any top-k tokens. `banned_ids` are the tokens
        that the policy's softmax leaves out. The teacher's softmax leaves them out too.
        """
        # The recorded routing is the policy's, and does not apply to the teacher's experts.
        trajectories = [replace(item.trajectory, routes=None) for item in items]
        plan = self._planner.assign(trajectories, [item.group for item in items])
        distribution = replace(self._distribution, banned_ids=tuple({*self._distribution.banned_ids, *banned_ids}))
        self._ranks.call(Rank.restore_to_gpu)
        scored = score_packs(self._ranks, self._layout, plan, distribution)
        self._ranks.call(Rank.offload_weights)
        for item, scores in zip(items, scored, strict=True):
            item.columns[TEACHER_LOGPROBS] = scores.logprobs
            if scores.top_logprobs is not None and scores.top_ids is not None:
                item.columns[TEACHER_TOP_LOGPROBS] = scores.top_logprobs
                item.columns[TEACHER_TOP_IDS] = scores.top_ids.astype(np.int32)
