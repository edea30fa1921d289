"""Builds real enroot and pyxis from source, and a small container image, for tests of Slurm jobs in containers."""

import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.support.command import REPOSITORY

PROGRAMS = ("cc", "make", "mksquashfs", "squashfuse", "fuse-overlayfs", "gawk", "jq", "parallel")
HEADERS = ("/usr/include/bsd/stdlib.h", "/usr/include/slurm/spank.h")


def can_build():
    return all(map(shutil.which, PROGRAMS)) and all(Path(header).exists() for header in HEADERS)


class Enroot:
    """An installation of enroot and pyxis, built under `folder` from the archives in `sources`.

    It keeps enroot's default settings, such as a read-only root file system.
    """

    def __init__(self, sources, folder):
        self.bin, self._stores = folder / "bin", folder / "stores"
        self.plugin = folder / "pyxis" / "spank_pyxis.so"
        for name in ("enroot", "pyxis"):
            with tarfile.open(sources / f"{name}.tar.gz") as archive:
                archive.extractall(folder, filter="data")
        # The archive has no submodules. The system's libbsd replaces one, and only `enroot bundle` needs this.
        bundler = folder / "enroot" / "deps" / "dist" / "makeself" / "bin" / "enroot-makeself"
        bundler.parent.mkdir(parents=True)
        bundler.touch()
        _run("make", "-C", folder / "enroot", "--old-file=deps", "FORCE_GLIBC=1", f"prefix={folder}", "install")
        _run("make", "-C", folder / "pyxis")
        # The nodes share one machine, so each needs its own store. Their network namespaces tell them apart.
        store = f"{self._stores}/$(stat --dereference --format=%i /proc/self/ns/net)"
        settings = [f"ENROOT_{kind}_PATH {store}/{kind.lower()}\n" for kind in ("DATA", "RUNTIME", "CACHE")]
        (folder / "etc" / "enroot" / "enroot.conf").write_text("".join(settings))
        if not shutil.which("nvidia-container-cli"):  # as on a cluster's nodes without GPUs
            (folder / "etc" / "enroot" / "hooks.d" / "98-nvidia.sh").unlink()

    def containers(self):
        """Returns the relative paths of the enroot containers that exist on any node."""
        return sorted(str(path.relative_to(self._stores)) for path in self._stores.glob("*/data/*"))


def write_thin_image(path):
    """Writes a squashfs container image of a few kilobytes, and returns its path.

    The image bind-mounts this machine's programs, its Python and nemo-ext's own folders, and nothing else.
    """
    root = path.with_suffix(".root")
    for folder in ("etc", "root", "usr", "var"):
        (root / folder).mkdir(parents=True)
    for link in ("bin", "sbin", "lib", "lib64"):
        (root / link).symlink_to(f"usr/{link}")
    for name in ("passwd", "group", "ld.so.cache"):
        shutil.copy(f"/etc/{name}", root / "etc")
    borrowed = sorted({"/usr", "/etc/alternatives", sys.base_prefix, sys.prefix, str(REPOSITORY / "nemo_ext")})
    borrowed += [str(REPOSITORY / folder) for folder in ("recipes", "configs", "slurm")]
    (root / "etc" / "fstab").write_text("".join(f"{each} {each} none x-create=dir,rbind\n" for each in borrowed))
    (root / "etc" / "environment").write_text(f"PATH={sys.prefix}/bin:/usr/bin:/usr/sbin\nVLLM_NO_USAGE_STATS=1\n")
    _run("mksquashfs", root, path, "-all-root", "-quiet")
    shutil.rmtree(root)
    return path


def _run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, f"{shlex.join(done.args)}\n{done.stdout}{done.stderr}"
