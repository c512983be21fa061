"""The cases of MPI outside Docker: real launchers of Open MPI 5 and MPICH, and a hostfile of real pods."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from . import TESTS_DIR, toolkits
from .cluster import BASE_IMAGE, SCRATCH, Cluster, wait_for
from .targets import serve
from .toolkits import conda_forge, run_tool


def fetch() -> tuple[Path, Path]:
    return conda_forge("openmpi-5", ["openmpi=5"]) / "bin", conda_forge("mpich", ["mpich"]) / "bin"


def each_launcher_spreads_its_ranks_as_one_job(_: Cluster, outboard: Path) -> None:
    open_mpi, mpich = fetch()
    hosts, jobs = SCRATCH / "hosts", set()
    with serve(outboard, "sim") as server:
        rank: list[str | Path] = [outboard, "run", "--server", server.address("tls"), "--", "sh", "-c"]
        rank += ['echo "rank $OMPI_COMM_WORLD_RANK$PMI_RANK ${OUTBOARD_DEVICES##*#} $OUTBOARD_JOB"']
        launchers: dict[str, list[str | Path]] = {
            "openmpi": [open_mpi / "mpirun", "--allow-run-as-root", "--bind-to", "none", "--hostfile", hosts],
            "mpich": [mpich / "mpiexec", "-launcher", "fork", "-f", hosts],
        }
        for form, launcher in 2 * list(launchers.items()):
            run_tool([outboard, "hostfile", "--dns", "localhost", "--slots", "4", "--format", form, "-o", hosts])
            out = run_tool(["timeout", "120", *launcher, *rank], server.env)
            ranks = sorted(line.split()[1:] for line in out.splitlines() if line.startswith("rank "))
            assert [words[:2] for words in ranks] == [["0", "0"], ["1", "1"], ["2", "0"], ["3", "1"]], out
            assert len({words[2] for words in ranks}) == 1, out
            jobs.add(ranks[0][2])
    assert len(jobs) == 4, jobs


def four_ranks_share_one_card(_: Cluster, outboard: Path) -> None:
    settings = {"OMPI_CXX": "g++", "OUTBOARD_NVCC": str(toolkits.default().nvcc)}
    env = {**os.environ, **settings, "PATH": f"{fetch()[0]}:{os.environ['PATH']}"}
    check = TESTS_DIR.parent / "examples/check.py"
    out = run_tool([sys.executable, check, outboard, "--simulate", "--only", "mpi", "--timeout", "240"], env)
    assert out.startswith("ok mpi") and out.count("Every cell matches") == 3, out


def a_selector_gives_the_pods_that_run(cluster: Cluster, outboard: Path) -> None:
    hosts = SCRATCH / "hosts of pods"

    def hostfile(selector: str) -> subprocess.CompletedProcess[str]:
        command: list[str | Path] = [
            outboard,
            "hostfile",
            "-l",
            selector,
            "-n",
            "mpi",
            "--context",
            "test",
            "--slots",
            "3",
        ]
        return subprocess.run([*command, "-o", hosts], env=cluster.env, text=True, capture_output=True, timeout=120)

    kubectl = partial(cluster.kubectl, "--namespace=mpi")
    cluster.kubectl("create", "namespace", "mpi")
    try:
        wait_for("pods can be made", lambda: "default" in kubectl("get", "serviceaccounts"))
        for name, labels, spec in [
            ("one", "app=ranks", {}),
            ("two", "app=ranks", {}),
            ("other", "app=other", {}),
            ("stuck", "app=ranks,stuck=yes", {"nodeSelector": {"absent": "true"}}),
        ]:
            overrides = json.dumps({"spec": {"terminationGracePeriodSeconds": 0, **spec}})
            image = [f"--image={BASE_IMAGE}", "--image-pull-policy=Never"]
            kubectl("run", name, *image, f"--labels={labels}", f"--overrides={overrides}")
        kubectl("wait", "--for=condition=Ready", "--timeout=180s", "pod/one", "pod/two", "pod/other")
        addresses = kubectl("get", "pods", "one", "two", "-o", "jsonpath={.items[*].status.podIP}").split()
        done = hostfile("app=ranks")
        assert done.returncode == 0 and "leaving out 1 of 3: stuck is pending" in done.stderr, done.stderr
        for selector, saying in {
            "app=absent": "no pod in the namespace mpi of test matches app=absent",
            "stuck=yes": "no running container (stuck is pending)",
            "app in": "kubectl get failed",
        }.items():
            done = hostfile(selector)
            assert done.returncode == 1 and saying in done.stderr, done.stderr
        assert sorted(hosts.read_text().splitlines()) == sorted(f"{address} slots=3" for address in addresses)
    finally:
        cluster.kubectl("delete", "namespace", "mpi", "--wait=false")


CASES = [each_launcher_spreads_its_ranks_as_one_job, four_ranks_share_one_card, a_selector_gives_the_pods_that_run]


@contextmanager
def cases(cluster: Cluster, outboard: Path) -> Iterator[dict[str, Callable[[], None]]]:
    yield {case.__name__: partial(case, cluster, outboard) for case in CASES}
