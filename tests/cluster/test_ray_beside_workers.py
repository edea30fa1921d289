"""Tools, environments and rewards that use Ray themselves."""

import pytest

from tests.support.batches import write_rows
from tests.support.command import nemo_ext


@pytest.mark.parametrize("spread", [False, True])
def test_an_environment_that_imports_ray_gets_a_session_beside_local_workers(spread, model_dir, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import ray\n"
        "class Remote:\n"
        "    def reset(self, row, images): pass\n"
        "    def step(self, response): return '', ray.get(ray.remote(lambda: 0.25).remote()), True\n"
    )
    rows = write_rows(tmp_path / "rows.jsonl", [{"problem": "?"}])
    settings = f"model.path={model_dir} data.train={rows} data.validation=null run.dir=run run.steps=1 "
    settings += "tools.environment=mine.py:Remote rewards=[environment] algorithm.prompts_per_step=1 "
    settings += f"algorithm.group_size=2 cluster.runtime=local tools.spread={spread}"
    assert "reward 0.250" in nemo_ext("train", "tiny-grpo", *settings.split(), cwd=tmp_path)


def test_a_multi_turn_nemo_rl_actor_can_start_ray_work_of_its_own(model_dir, tmp_path):
    (tmp_path / "env.py").write_text("""
import ray, types

@ray.remote
class Env:
    def step(self, logs, metadata):
        reward = ray.get(ray.remote(lambda: 0.5).remote())
        said = [{"content": "?"}]
        return types.SimpleNamespace(observations=said, metadata=metadata, rewards=[reward], terminateds=[True])
""")
    settings = "tools.environment=env.py:Env rewards=[environment] validation.max_rows=2"
    assert "accuracy 0.500" in nemo_ext("eval", "tiny-grpo", f"model.path={model_dir}", *settings.split(), cwd=tmp_path)


def test_a_tool_can_use_the_runs_ray(tmp_path):
    (tmp_path / "mine.py").write_text("import ray\ndef ask(): return ray.get(ray.remote(lambda: 'ab' * 2).remote())")
    (tmp_path / "program.py").write_text("""
from nemo_ext.config.cluster import Cluster
from nemo_ext.runtime.ray_session import private_ray
from tests.support.episodes import Turns

with private_ray(Cluster()):
    toolbox = Turns(use=["mine.py:ask"])
    print(toolbox.step('<tool_call>{"name": "ask", "arguments": {}}</tool_call>'))
""")
    assert "abab" in nemo_ext(cwd=tmp_path, python=["program.py"])
