"""The test rig: toolkits, cached builds, servers and the runner."""

import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

TESTS_DIR = Path(__file__).resolve().parent.parent
TARGET_DIR = TESTS_DIR.parent / os.environ.get("CARGO_TARGET_DIR", "target")


class RigError(Exception):
    """The tests cannot be run. The message names the cause and the remedy."""


def exit_with(main: Callable[[], int]) -> NoReturn:
    # Unwind on SIGTERM as on Ctrl-C, so that servers, containers and cgroups are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except RigError as error:
        sys.exit(f"tests/{Path(sys.argv[0]).name}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
