"""The paths of the tests' agents, and a reader of the rollouts that their runs save."""

from nemo_ext.rollout.recorded import GroupReader, RecordedGroups
from tests.support.command import REPOSITORY
from tests.support.models import recipe_for

AGENTS = f"{REPOSITORY}/tests/support/agents.py"
LANGCHAIN = f"{REPOSITORY}/tests/support/langchain_agent.py:zooming"


def saved_groups(run, model, step=1):
    recipe = recipe_for(model.folder)
    groups = RecordedGroups(f"{run}/rollouts/step-{step:06}.jsonl", GroupReader(model, recipe.data, recipe.algorithm))
    return [groups.group(index) for index in range(len(groups))]
