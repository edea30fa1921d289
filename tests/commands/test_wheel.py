"""What a wheel holds."""

import subprocess
import sys
import zipfile

from nemo_ext.config.loading import shipped_recipes
from tests.support.command import REPOSITORY


def test_the_wheel_finds_its_recipes_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=REPOSITORY, check=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    listing = subprocess.check_output([sys.executable, "-m", "nemo_ext", "recipes"], cwd=tmp_path / "site", text=True)
    assert [line.split()[0] for line in listing.splitlines()] == list(shipped_recipes())
    assert (tmp_path / "site" / "nemo_ext" / "demo" / "chat_template.jinja").exists()
