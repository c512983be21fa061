"""Tells JAX that there is an NVIDIA GPU, which it otherwise judges by a device node that only root can make.

JAX imports every module of the namespace package `jax_plugins` before it looks. No other program imports this one.
"""

import importlib


def initialize() -> None:
    try:
        hardware = importlib.import_module("jax._src.hardware_utils")
    except ImportError:
        return  # Releases without this module look for no device node.
    vars(hardware)["has_visible_nvidia_gpu"] = lambda: True
