"""Puts Outboard's stand-in for CUPTI ahead of NVIDIA's, just before PyTorch or JAX is imported.

Both find NVIDIA's library by a path of their own, which no variable overrides. Python imports this module when it
starts. It then runs the `sitecustomize` that it hides, if there is one.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_LIBRARIES = os.path.dirname(_HERE)


class _ImportWatcher:
    """A finder that finds nothing."""

    has_loaded_aliases = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        # Libraries look for these packages without importing them, but never for a module inside one.
        if name in ("torch._C", "jax._src"):
            import contextlib

            # A program that finds no driver can still use the CPU.
            with contextlib.suppress(ImportError, OSError):
                self.load_for(name.partition(".")[0])

    def load_for(self, package: str) -> None:
        import ctypes
        import glob

        # A program may have reset the loader's search path, to get NVIDIA's driver.
        if not hasattr(ctypes.CDLL("libcuda.so.1"), "outboardClientVersion"):
            return
        # PyTorch is linked to CUPTI, and the loader binds it to the first global definition of each function.
        ctypes.CDLL("libcuda.so.1", mode=ctypes.RTLD_GLOBAL)
        if package == "jax" and "torch" not in sys.modules:
            # JAX opens CUPTI by its name, and gets the first library that has that name.
            for alias in glob.glob(os.path.join(glob.escape(_LIBRARIES), "aliases", "libcupti.so.*")):
                ctypes.CDLL(alias)
            self.has_loaded_aliases = True
        elif package == "torch" and self.has_loaded_aliases:
            # PyTorch will get an alias too, and may be linked to functions that are newer than the stand-in.
            for folder in sys.path:
                for library in glob.glob(os.path.join(glob.escape(folder), "nvidia", "*", "lib", "libcupti.so.*")):
                    ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL)


def _run_hidden_module() -> None:
    from importlib import machinery, util

    later = [folder for folder in sys.path if not os.path.exists(os.path.join(folder, "..", ".outboard-libraries"))]
    spec = machinery.PathFinder.find_spec(__name__, later)
    if spec and spec.loader:
        sys.modules[__name__] = module = util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _ImportWatcher())
_run_hidden_module()
