"""Makes every program of this Python environment use Outboard's libraries. A `.pth` file imports it at the start."""

import os


def _load() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    folder = os.path.join(here, "lib")
    # WSL has its /dev/dxg with any maker's GPU, so there only the library tells.
    has_driver = os.path.exists("/proc/driver/nvidia/version") or os.path.exists("/usr/lib/wsl/lib/libcuda.so.1")
    if has_driver and not os.path.exists(os.path.join(here, "hide-driver")):
        return
    others = [path for path in os.environ.get("LD_LIBRARY_PATH", "").split(":") if path and path != folder]
    if any(os.path.exists(os.path.join(path, ".outboard-libraries")) for path in others):
        return  # Under `outboard run`, which has its own copy.

    import ctypes

    # The loader has read its search path already, but finds a loaded library by its name.
    for name in ("libcuda.so", "libnvidia-ml.so"):
        ctypes.CDLL(os.path.join(folder, f"{name}.1"))
        ctypes.CDLL(os.path.join(here, "aliases", name))
    # For Triton, compilers and child processes.
    os.environ["TRITON_LIBCUDA_PATH"] = folder
    for variable in ("LD_LIBRARY_PATH", "LIBRARY_PATH"):
        paths = [path for path in os.environ.get(variable, "").split(":") if path and path != folder]
        os.environ[variable] = ":".join([folder, *paths])


_load()
