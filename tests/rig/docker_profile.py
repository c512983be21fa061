"""Pinned and managed memory in a container with Docker's default profile, which forbids userfaultfd."""

from pathlib import Path

from . import behaviour, toolkits
from .swarm_engine import BASE_IMAGE, Engine

SUBJECTS = ["host_memory", "managed_memory", "managed_variables"]
SIMULATED_ARCH = 90
SCRIPT = """
    grep -q 'Seccomp:.*2' /proc/self/status
    outboard serve --simulate 1 --listen 127.0.0.1:7700 --state-dir /tmp/server --detach
    outboard doctor --server unix:/tmp/server/outboard.sock | grep 'comes from a remote one at each wait'
    for server in unix:/tmp/server/outboard.sock "$(outboard token create tests --state-dir /tmp/server)"; do
      for program in /programs/*; do
        for case in $("$program" --list | cut -d' ' -f1); do
          status=0
          timeout 120 outboard run --server "$server" -- "$program" "$case" 2>&1 || status=$?
          echo "status $status of $case"
        done
      done
    done
"""


def check_host_memory(engine: Engine, outboard: Path) -> None:
    """Runs those subjects' cases over both links, with the server in the same container."""
    behaviour.cases(toolkits.default(), SIMULATED_ARCH, [f"{subject}." for subject in SUBJECTS], 2, 0)
    mounts = [f"--volume={behaviour.BUILD_DIR / subject}:/programs/{subject}:ro" for subject in SUBJECTS]
    mounts.append(f"--volume={outboard}:/usr/local/bin/outboard:ro")
    output = engine.docker("run", "--rm", "--network=none", *mounts, BASE_IMAGE, "bash", "-ec", SCRIPT)
    statuses = [int(line.split()[1]) for line in output.splitlines() if line.startswith("status ")]
    # The cases that need two GPUs or io_uring say that they are skipped, once for each link.
    assert set(statuses) <= {0, 77} and statuses.count(77) <= 4 and len(statuses) > 80, output
