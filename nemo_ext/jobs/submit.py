"""Finds every mistake that it can on the login node, fetches what the job needs, and queues it."""

import logging
import subprocess
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub.constants

from nemo_ext.cluster.slurm import Site, job_script, with_mounts_for
from nemo_ext.config.loading import load_recipe, to_yaml
from nemo_ext.config.schema import as_sources
from nemo_ext.errors import UserError
from nemo_ext.jobs.demo_assets import with_demo_assets
from nemo_ext.jobs.plan import make_plan
from nemo_ext.jobs.train import Training

log = logging.getLogger(__name__)


def submit(name: str, overrides: Sequence[str], site: Site, dry_run: bool) -> str:
    """Returns what to tell the user: the script, or where the job's log will be."""
    recipe = load_recipe(name, overrides)
    if not (plan := make_plan(recipe)).estimate.fits:
        raise UserError(plan.verdict())
    run, hub_cache = Path(recipe.run.dir).expanduser().absolute(), Path(huggingface_hub.constants.HF_HOME)
    sources = [*as_sources(recipe.data.train), *as_sources(recipe.data.validation)]
    named = [
        recipe.model.path,
        recipe.data.trajectories,
        recipe.data.image_dir,
        *(each for one in sources for each in (one.path, one.image_dir)),
    ]
    code = [*(reward.function for reward in recipe.rewards), *recipe.tools.use, recipe.tools.environment or ""]
    named += [recipe.tools.server, *(path.partition(".py:")[0] + ".py" for path in code if ".py:" in path)]
    paths = [Path(path).expanduser().absolute() for path in filter(None, named)]
    if not dry_run:
        # Downloads the model and data, and checks every shard. A container brings its own packages.
        training = Training(with_demo_assets(recipe, run / "assets"), check_packages=site.container is None)
        paths += [training.model.folder, *training.inputs]
    if site.container:
        if site.container.endswith(".sqsh") and not Path(site.container).is_file():
            raise UserError(f"the container image {site.container} does not exist; containers/make-sqsh.sh makes one")
        # Hub snapshots are links into the cache, and other paths may be links too.
        present = [each for path in (*paths, hub_cache) if path.exists() for each in (path, path.resolve())]
        folders = [Path.cwd(), run, *(path if path.is_dir() else path.parent for path in present)]
        site = site.model_copy(update={"mounts": with_mounts_for(site.mounts, folders)})

    offline = {"HF_HOME": str(hub_cache), "HF_HUB_OFFLINE": "1"}
    script = job_script(run, to_yaml(recipe.model_dump(mode="json")), recipe.cluster, site, offline)
    if dry_run:
        return script
    run.mkdir(parents=True, exist_ok=True)
    (run / "job.sbatch").write_text(script, encoding="utf-8")
    try:
        queued = subprocess.run(["sbatch", "--parsable", run / "job.sbatch"], capture_output=True, text=True)
    except FileNotFoundError:
        raise UserError(f"sbatch is not on the PATH; the script is in {run / 'job.sbatch'}") from None
    if queued.returncode:
        raise UserError(f"Slurm refused the job: {queued.stderr.strip()}")
    job = queued.stdout.strip().partition(";")[0]
    return f"Submitted batch job {job}. Its log will be {run / f'{job}-logs' / 'ray-driver.log'}"
