"""The cases of `outboard map --kubernetes`: pods on a real cluster, and two servers with simulated GPUs on its node."""

import json
import os
import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from . import TESTS_DIR, toolkits
from .cluster import NODE_ADDRESS, SCRATCH, Cluster, wait_for
from .processes import Process
from .toolkits import run_tool

WITH_OUTBOARD, WITHOUT_OUTBOARD = "localhost/with-outboard:test", "localhost/without-outboard:test"
FOLDER = SCRATCH / "sweeps"
# Pods of cases that use `patch.yaml` see FOLDER as /shared.
PATCH = f"""
spec:
  template:
    spec:
      containers:
        - name: task
          volumeMounts: [{{name: shared, mountPath: /shared}}]
      volumes: [{{name: shared, hostPath: {{path: {FOLDER}}}}}]
"""


class User:
    def __init__(self, cluster: Cluster, outboard: Path) -> None:
        self.cluster, self.outboard = cluster, str(outboard)
        self.env = {**cluster.env, "HOME": str(FOLDER), "OUTBOARD_NVCC": str(toolkits.default().nvcc)}

    def run(self, *arguments: str, **env: str) -> subprocess.CompletedProcess[bytes]:
        command = [self.outboard, *arguments]
        return subprocess.run(command, env=self.env | env, cwd=FOLDER, capture_output=True, timeout=300)

    def ok(self, *arguments: str) -> bytes:
        done = self.run(*arguments)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    def tasks(self) -> list[dict[str, Any]]:
        return list(json.loads(self.ok("jobs", "show", "--json"))["tasks"])

    def column(self, field: str) -> list[Any]:
        return [task[field] for task in self.tasks()]

    def nothing_is_left(self) -> None:
        wait_for("the Job, its pods and its Secrets are gone", lambda: not self.cluster.objects("jobs,pods,secrets"))


def sweep(options: str, script: str, *inputs: str, image: str = WITH_OUTBOARD) -> list[str]:
    return ["map", "--kubernetes", "--image", image, *options.split(), "--", "sh", "-c", script, "sh", ":::", *inputs]


def kernels_run_in_pods_on_both_servers(user: User) -> None:
    out = user.ok(*sweep("-k", "probe $1", "1", "2", "3", "4")).decode()
    tasks = user.tasks()
    archs = [800 if task["gpu"]["server"].endswith(":7001") else 900 for task in tasks]
    assert out == "".join(f"{arch} 1 {number**2}\n" for number, arch in enumerate(archs, 1)), out
    assert set(archs) == {800, 900} and all(task["seconds"] > 0 for task in tasks), tasks


def inputs_and_output_are_exact_in_an_image_without_outboard(user: User) -> None:
    inputs = ["two words", "$(HOME) `x` 'y' %41", os.fsdecode(b"\xff\r\n\n")]
    script = 'printf "%s|" "$1"; echo warning $OUTBOARD_TASK >&2'
    out = user.ok(*sweep(f"-k --per-gpu 2 --outboard-image {WITH_OUTBOARD}", script, *inputs, image=WITHOUT_OUTBOARD))
    assert out == b"".join(os.fsencode(value) + b"|" for value in inputs), out
    assert user.column("stderr") == ["warning 1\n", "warning 2\n", "warning 3\n"]


def inputs_may_fill_several_secrets(user: User) -> None:
    (FOLDER / "long").write_text("".join(f"{letter * 120_000}\n" for letter in "abcdefgh"))
    command = [*sweep("-k --per-gpu 2", "echo $1 | tail -c 2; echo ${#1}")[:-1], "::::", "long"]
    assert user.ok(*command).decode() == "".join(f"{letter}\n120000\n" for letter in "abcdefgh")


def failures_retries_and_limits_are_recorded_and_resumed(user: User) -> None:
    script = "[ -e /shared/mended ] || case $1 in bad) echo oops >&2; exit 3 ;; slow) sleep 300 ;; esac; echo $1"
    options, inputs = f"-k --per-gpu 2 --retries 1 --timeout 4s --patch {FOLDER}/patch.yaml", ("good", "bad", "slow")
    done = user.run(*sweep(options, script, *inputs))
    assert done.returncode == 2 and b"1 succeeded, 2 failed" in done.stderr, done.stderr
    assert user.column("error") == [None, "exit status 3", "ran past its time limit of 4s"]
    assert user.column("attempts") == [1, 2, 2] and user.column("stderr")[1] == "oops\n"
    (FOLDER / "mended").touch()
    other_image = user.run(*sweep(f"{options} --resume", script, *inputs, image=WITHOUT_OUTBOARD))
    assert other_image.returncode == 125 and b"the image changed" in other_image.stderr, other_image.stderr
    # The pods find /shared only if the job has kept its options.
    job = json.loads(user.ok("jobs", "show", "--json"))["id"]
    assert user.ok("map", f"--resume={job}") == b"good\nbad\nslow\n"
    assert user.column("attempts") == [1, 3, 3]


def the_job_ends_with_the_command_and_keeps_its_results(user: User) -> None:
    script = "echo $1 >> /shared/ran; until [ $1 = a -o -e /shared/go-$1 ]; do sleep 0.2; done; echo $1"
    command = sweep(f"--resume --patch {FOLDER}/patch.yaml", script, "a", "b", "c")
    in_folder = ["env", "--chdir", str(FOLDER), user.outboard]
    (ran := FOLDER / "ran").touch()

    def pods(phase: str) -> list[dict[str, Any]]:
        return [pod for pod in user.cluster.objects("pods") if pod["status"]["phase"] == phase]

    with Process([*in_folder, *command], user.env) as process:
        wait_for("all have started", lambda: len(ran.read_text().split()) == 3)
        (job,) = user.cluster.objects("jobs")
        assert [job["spec"][key] for key in ("completionMode", "completions", "parallelism")] == ["Indexed", 3, 2]
        assert "outboard://" not in json.dumps(user.cluster.objects("jobs,pods"))
        process.signal(signal.SIGINT)
        assert process.wait(180) == -signal.SIGINT, process.output()
    assert not user.cluster.objects("jobs,pods") and user.column("state") == ["succeeded", "pending", "pending"]

    with Process([*in_folder, *command], user.env) as process:
        wait_for("two run again", lambda: len(pods("Running")) == 2 and len(ran.read_text().split()) == 5)
        user.cluster.kubectl("delete", "pod", "--selector=batch.kubernetes.io/job-completion-index=1")
        wait_for("the deleted pod is replaced", lambda: len(ran.read_text().split()) == 6)
        process.signal(signal.SIGSTOP)
        (FOLDER / "go-b").touch()
        wait_for("one has finished unseen", lambda: pods("Succeeded"))
    user.nothing_is_left()
    (FOLDER / "go-c").touch()
    assert user.ok(*command) == b"a\nb\nc\n"
    assert user.column("stdout") == ["a\n", "b\n", "c\n"] and sorted(ran.read_text().split()) == list("abbcccc")


def what_cannot_work_is_explained(user: User) -> None:
    def error(options: str, image: str = WITH_OUTBOARD, **env: str) -> str:
        done = user.run(*sweep(options, "true", "a", image=image), **env)
        assert done.returncode == 125, done
        return done.stderr.decode()

    (FOLDER / "never.yaml").write_text("spec: {template: {spec: {containers: [{name: task, imagePullPolicy: Never}]}}}")
    (FOLDER / "empty").touch()
    for text, part in [
        (error("", WITHOUT_OUTBOARD), "--outboard-image"),
        (error("--patch never.yaml", "localhost/absent:test"), "cannot get the image localhost/absent:test"),
        (error("--patch absent.yaml"), "cannot apply"),
        (error("--namespace absent"), 'namespaces "absent" not found'),
        (error("--context absent"), "absent"),
        (error(f"--server unix:{FOLDER}/7001/outboard.sock"), "pods cannot reach"),
        (error("", KUBECONFIG=str(FOLDER / "empty")), "no current cluster"),
        (error("", PATH="/nowhere"), "cannot run kubectl"),
    ]:
        assert part in text, text


CASES = [
    kernels_run_in_pods_on_both_servers,
    inputs_and_output_are_exact_in_an_image_without_outboard,
    inputs_may_fill_several_secrets,
    failures_retries_and_limits_are_recorded_and_resumed,
    the_job_ends_with_the_command_and_keeps_its_results,
    what_cannot_work_is_explained,
]


@contextmanager
def cases(cluster: Cluster, outboard: Path) -> Iterator[dict[str, Callable[[], None]]]:
    FOLDER.mkdir()
    (FOLDER / "patch.yaml").write_text(PATCH)
    user = User(cluster, outboard)

    def run(case: Callable[[User], None]) -> None:
        case(user)
        user.nothing_is_left()

    with ExitStack() as stack:
        for port, arch in ("7001", "8.0"), ("7002", "9.0"):
            state = ["--state-dir", str(FOLDER / port)]
            options = ["--listen", f"{NODE_ADDRESS}:{port}", "--simulate", "1", "--simulate-arch", arch, *state]
            server = stack.enter_context(Process([user.outboard, "serve", *options], user.env))
            wait_for("a server listens", partial(lambda it: "Listening on " in it.output(), server))
            user.ok("join", user.ok("token", "create", "sweeps", *state).decode().strip())
        user.ok("build", str(TESTS_DIR.parent / "crates/cli/tests/jobs/probe.cu"), "-o", "probe")
        run_tool(["strip", outboard, "-o", FOLDER / "outboard"])
        programs = {"/bin/probe": FOLDER / "probe", "/bin/outboard": FOLDER / "outboard"}
        cluster.load_image(WITH_OUTBOARD, programs)
        cluster.load_image(WITHOUT_OUTBOARD, {"/bin/probe": FOLDER / "probe"}, libraries_of=[outboard])
        yield {case.__name__: partial(run, case) for case in CASES}
