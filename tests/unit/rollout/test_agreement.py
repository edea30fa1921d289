"""The diagnosis of a gap between the sampler and the trainer, and a group's shared routes."""

import numpy as np

from nemo_ext.core.trajectory import Completion, TrajectoryGroup
from nemo_ext.rollout.agreement import diagnose, unify_prompt_routes
from tests.support.batches import plain


def test_the_diagnosis_tells_images_from_decoding():
    seen, unseen = plain([9, 9], [1, 2], [(0, "a", 2)]), plain([5], [1, 2])
    assert diagnose([seen, unseen], [np.full(2, 0.1)] * 2, 0.2) is None
    assert "look at the images" in diagnose([seen] + [unseen] * 9, [np.ones(2)] + [np.zeros(2)] * 9, 0.2)
    assert "look at decoding" in diagnose([seen, unseen], [np.array([0, 1])] * 2, 0.2)


def test_siblings_take_the_first_ones_prompt_routes_and_disagreements_are_counted():
    def answer(routes):
        return plain([5, 6], []).extended(
            Completion(np.array([1, 2]), np.zeros(2), False, 0, np.array(routes)[:, None])
        )

    group = TrajectoryGroup("", [answer([[0, 1], [2, 3], [0, 1]]), answer([[1, 0], [1, 3], [2, 3]])])
    assert unify_prompt_routes(group) == 1
    assert group.trajectories[1].routes[:, 0].tolist() == [[0, 1], [2, 3], [2, 3]]
