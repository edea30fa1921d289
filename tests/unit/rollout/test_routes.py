"""Expert routes: their check where they enter a run."""

import json
from dataclasses import replace

import numpy as np
import pytest

from nemo_ext.core.errors import RunError, UserError
from nemo_ext.core.routes import why_invalid
from nemo_ext.core.trajectory import Completion, Trajectory, TrajectoryGroup
from nemo_ext.data.image_files import MediaFinder
from nemo_ext.inference.decoding_engine import DecodingEngine
from nemo_ext.inference.engine import Request
from nemo_ext.inference.interface import Sampling, Seed
from nemo_ext.rollout.recorded import GroupReader
from nemo_ext.rollout.saved_rollouts import save_rollouts
from tests.support.models import recipe_for

PROMPT = Trajectory(np.arange(40, 45), np.zeros(5, bool))


def test_the_check_agrees_with_counting_each_tokens_experts():
    random, verdicts = np.random.default_rng(0), []
    for _ in range(300):
        routes = random.integers(-1, 33, (random.integers(0, 3), 2, random.integers(1, 5)))
        rows = routes.reshape(-1, routes.shape[-1]).tolist()
        verdicts.append(all(len(set(row) & set(range(32))) == len(row) for row in rows))
        assert (why_invalid(routes, 32) is None) == verdicts[-1]
    assert 50 < sum(verdicts) < 250


def answer_with(wrong, shape):
    routes = np.tile(np.arange(shape.top_k), (len(PROMPT) + 1, shape.layers, 1))
    routes[3, 2] = wrong
    return Completion(np.array([50, 51]), np.zeros(2, np.float32), False, 0, routes)


class OneAnswer(DecodingEngine):
    def __init__(self, completion):
        super().__init__()
        self._completion = completion

    def _decode(self, deadline, usage):
        return dict.fromkeys(self._open, self._completion)

    def _start(self, *_):
        """Does nothing, since the answer is ready."""

    _interrupt = _clear_caches = needed_weights = connect = receive_weights = _start


def test_a_damaged_route_is_refused_by_the_engine_and_by_the_reader_of_saved_rollouts(model, tmp_path):
    recipe, shape = recipe_for(model.folder), model.shape

    def sample(completion):
        engine = OneAnswer(completion)
        engine.set_up_routes(shape.experts)
        return engine.advance([Request(0, PROMPT, Sampling(2, (), ()), Seed(0))])

    def read(completion):
        save_rollouts(tmp_path / "saved", [TrajectoryGroup("", [PROMPT.extended(completion)], [1], [np.array(1.0)])])
        record = json.loads((tmp_path / "saved").read_text())
        return GroupReader(model, recipe.data, recipe.algorithm).read(record, "", MediaFinder([tmp_path]))

    sound = answer_with([1, 0], shape)
    assert np.array_equal(sample(sound).outputs[0].completion.routes, read(sound).trajectories[0].routes)
    for wrong in ([1, 1], [0, shape.experts], [-1, 0]):
        for enter, error in ((sample, RunError), (read, UserError)):
            with pytest.raises(error, match=f"in layer 2 is .*, but must name 2 different experts of {shape.experts}"):
                enter(answer_with(wrong, shape))
    for misshapen in (sound.routes[:-1], sound.routes[:, :-1], sound.routes.astype(float)):
        with pytest.raises(UserError, match="from another model"):
            read(replace(sound, routes=misshapen))
