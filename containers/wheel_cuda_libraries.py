"""Makes Transformer Engine use the CUDA libraries that torch uses: those from pip's wheels.

Left alone it prefers the system's, so two copies of cuDNN are loaded and torch runs on the older one. Where the system
has none, it finds neither cuDNN's parts nor NCCL. install.sh has every Python of the image import this file, which does
nothing until Transformer Engine is imported. So no shell has to be set up, and a site's LD_LIBRARY_PATH does no harm.
"""

import os
import sys

_WHEELS = os.path.join(os.path.dirname(__file__), "nvidia")
_CUDNN = os.path.join(_WHEELS, "cudnn")
_TOOLKIT = os.path.join(_WHEELS, "cu13")
# Each part stands after those that it links to.
_CUDNN_PARTS = ("graph", "engines_precompiled", "engines_runtime_compiled", "heuristic", "ops", "adv", "cnn")


def _load_libraries():
    import ctypes

    import torch  # noqa: F401  It loads cuBLAS, NCCL, the runtime and cuDNN's front library from the wheels.

    os.environ.update(CUDNN_HOME=_CUDNN, CUDNN_PATH=_CUDNN, NVRTC_HOME=_TOOLKIT, CURAND_HOME=_TOOLKIT)
    # cuDNN's Python front end reads this itself, and takes the first copy that it finds.
    folders = [os.path.join(_CUDNN, "lib"), *filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))]
    os.environ["LD_LIBRARY_PATH"] = ":".join(dict.fromkeys(folders))
    for part in _CUDNN_PARTS:
        ctypes.CDLL(os.path.join(_CUDNN, "lib", f"libcudnn_{part}.so.9"))


class _BeforeTransformerEngine:
    """An import finder that finds nothing, and only acts first."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "transformer_engine.common":  # the first module to load a library
            _load_libraries()


sys.meta_path.insert(0, _BeforeTransformerEngine)
