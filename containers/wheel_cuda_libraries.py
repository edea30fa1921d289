"""Makes Transformer Engine use the same CUDA libraries as torch, which are those from pip's wheels.

By default Transformer Engine prefers the system's libraries, so two copies of cuDNN are loaded and torch runs on the
older one. If the system has none, it finds neither cuDNN's sub-libraries nor NCCL.

install.sh makes every Python process in the container image import this file, which does nothing until Transformer
Engine is imported. So no shell has to be set up, and a cluster's own LD_LIBRARY_PATH does no harm.
"""

import os
import sys

_WHEELS = os.path.join(os.path.dirname(__file__), "nvidia")
_CUDNN = os.path.join(_WHEELS, "cudnn")
_TOOLKIT = os.path.join(_WHEELS, "cu13")
# cuDNN's sub-libraries in loading order: each comes after those that it links to.
_CUDNN_PARTS = ("graph", "engines_precompiled", "engines_runtime_compiled", "heuristic", "ops", "adv", "cnn")


def _load_libraries():
    """Loads the CUDA libraries from pip's wheels, and points Transformer Engine's environment variables at them."""
    import ctypes

    import torch  # noqa: F401  It loads cuBLAS, NCCL, the runtime and cuDNN's front library from the wheels.

    os.environ.update(CUDNN_HOME=_CUDNN, CUDNN_PATH=_CUDNN, NVRTC_HOME=_TOOLKIT, CURAND_HOME=_TOOLKIT)
    # cuDNN's Python front end reads LD_LIBRARY_PATH itself, and loads the first copy of cuDNN that it finds there.
    folders = [os.path.join(_CUDNN, "lib"), *filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))]
    os.environ["LD_LIBRARY_PATH"] = ":".join(dict.fromkeys(folders))
    for part in _CUDNN_PARTS:
        ctypes.CDLL(os.path.join(_CUDNN, "lib", f"libcudnn_{part}.so.9"))


class _BeforeTransformerEngine:
    """An import hook that loads the wheels' CUDA libraries just before Transformer Engine is imported.

    It never finds a module itself, so the import then goes on as usual.
    """

    @staticmethod
    def find_spec(name, path=None, target=None):
        """Loads the CUDA libraries if `name` is Transformer Engine's first module to need them. Always returns None."""
        if name == "transformer_engine.common":  # the first module to load a library
            _load_libraries()


sys.meta_path.insert(0, _BeforeTransformerEngine)
