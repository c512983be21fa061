"""The test rig: toolkits, cached builds, servers and the runner."""

import os
from pathlib import Path

TESTS_DIR = Path(__file__).resolve().parent.parent
TARGET_DIR = TESTS_DIR.parent / os.environ.get("CARGO_TARGET_DIR", "target")


class RigError(Exception):
    """The tests cannot be run. The message names the cause and the remedy."""
