"""The cases of the device plugin and the Helm chart, whose server has two simulated GPUs."""

import http.client
import json
import re
import secrets
import socket
import ssl
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from . import RigError, cluster_claims
from . import cluster_images as images
from .cluster import NODE_ADDRESS, Cluster, wait_for
from .cluster_chart import CHART, FOLDER, GPU_MIB, GPUS, SHARES, SYSTEM, TEAM, Pod, Site, container, fetch_helm
from .cluster_containers import CANNOT_LOAD, uuids_listed, uuids_seen
from .processes import Process
from .toolkits import run_tool


def fetch() -> None:
    images.fetch()
    fetch_helm()


def complaint(pod: Pod) -> str:
    """Why its container does not start, as `kubectl get` and `describe` show it."""

    def message() -> str:
        (status,) = pod.status().get("containerStatuses", [{}])
        return str(status.get("state", {}).get("waiting", {}).get("message", ""))

    wait_for(f"{pod.name}'s status has a message", message)
    return message()


def an_unmodified_image_computes_whatever_its_library_path(site: Site) -> None:
    locked = {"runAsUser": 1000, "readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}}
    own_path = [{"name": "LD_LIBRARY_PATH", "value": "/app/lib"}]
    script = "probe 12 && echo $LD_LIBRARY_PATH && nvidia-smi -L"
    pod = site.create("plain", container("main", script, env=own_path, securityContext=locked))
    without = site.create("without", container("main", "probe; echo $?; ls /.outboard 2>/dev/null", gpus=0))
    first = site.create("first", container("main", "true", gpus=0), initContainers=[container("init", "probe 3")])
    both = site.create("both", container("main", "probe 5", gpus=2), initContainers=[container("init", "probe 4")])
    assert re.fullmatch(r"900 1 144\n/app/lib\nGPU 0: Simulated GPU.*\n", pod.output()), pod.output()
    assert (without.output(), first.output()) == ("3\n", "900 1 9\n")
    assert sorted(both.output().splitlines()) == ["900 1 16", "900 2 25"], both.output()
    wait_for("pods that have finished lose their tokens", lambda: not site.pod_tokens())


def pods_that_exceed_a_gpu_together_all_finish_right(site: Site) -> None:
    pods = [site.start(f"large-{number}", "sharer") for number in range(GPUS * SHARES)]
    mib = GPU_MIB * 5 // 8
    assert [pod.ready().ask(f"plain={mib}") for pod in pods] == [["ok"]] * len(pods)
    late = site.create("late", container("main", "probe 2"))
    for pod in pods:
        pod.tell("work=20 verify")
    wait_for("all have finished", lambda: all(len(pod.answers()) == 4 for pod in pods))
    assert [pod.answers() for pod in pods] == [["ok"] * 4] * len(pods)
    sessions = site.sessions().values()
    assert sorted(session["gpus"][0]["index"] for session in sessions) == sorted([*range(GPUS)] * SHARES)
    assert sum(session["swap_ins"]["count"] for session in sessions) >= GPUS * (SHARES - 1)
    assert "Insufficient outboard.dev/gpu" in json.dumps(late.status())
    pods[0].kubectl("delete")
    assert late.output() == "900 1 4\n"


def annotations_set_a_limit_and_a_weight_that_the_pod_cannot_change(site: Site) -> None:
    annotations = {"memory": "64Mi", "weight": "3", "class": "batch"}
    pod = site.start("limited", "puppet", terms=annotations, restartPolicy="Always")
    site.start("other", "puppet").ready()
    assert pod.ready().ask("memory hold=48 hold=48") == ["64 64 ok", "ok", "error 2"]
    # The limit is of all its processes together.
    assert pod.shell("puppet hold=48 hold=8") == "ok\nerror 2\nok\n"
    wait_for("the pods of the case before have lost their tokens", lambda: len(site.pod_tokens()) == 2)
    terms = {name: (token["memory"], token["weight"]) for name, token in site.pod_tokens().items()}
    assert terms == {"pod:team/limited": ({"bytes": 64 << 20}, 3), "pod:team/other": (None, 1)}, terms

    assert site.sessions()["pod:team/limited"]["process"]["class"] == "batch"
    assert pod.shell("OUTBOARD_GPUS=all puppet ids").count("/") == 1
    others_gpu = 1 - site.sessions()["pod:team/limited"]["gpus"][0]["index"]
    for script, refusal in [
        (f"OUTBOARD_DEVICES=unix:/.outboard/pool/server.sock#{others_gpu} puppet check", "is not for GPU"),
        ("OUTBOARD_CLASS=normal puppet check", "no class above batch"),
        ("OUTBOARD_SERVER=unix:/.outboard/guests/outboard.sock puppet check", "without a token"),
        ("outboard drain --server unix:/.outboard/pool/server.sock", "only an operator"),
        (f"outboard kill {site.sessions()['pod:team/other']['id']}", "session"),
        ("touch /.outboard/pool/x", "Read-only"),
    ]:
        assert refusal in (said := pod.shell(script)), said
    assert pod.shell("ls /.outboard/guests") == "outboard.sock\n"
    assert {session["tenant"] for session in json.loads(pod.shell("outboard ps --json"))["sessions"]} == {
        "pod:team/limited"
    }

    pod.kubectl("annotate", "--overwrite", "outboard.dev/memory=200Mi")
    pod.crash()
    assert pod.ask("memory") == ["64 64 ok"] and "pod:team/other" in site.sessions()


def a_request_for_two_gets_two_different_gpus(site: Site) -> None:
    gpus = uuids_listed(site.gpus())
    assert uuids_seen(site.create("two", container("main", "puppet ids", gpus=2)).output()) == gpus
    assert "asks for 3 GPUs, and this node offers shares of 2" in complaint(site.start("three", "puppet", gpus=3))
    site.clear()
    # Until the only free shares are two of one GPU.
    singles = [site.start(f"single-{number}", "puppet") for number in range(GPUS * SHARES)]
    on_first = [pod for pod in singles if uuids_seen(pod.ready().ask("ids")[0]) == gpus[:1]]
    for pod in on_first[:2]:
        pod.kubectl("delete", "--wait=false")
    assert uuids_seen(site.create("two", container("main", "puppet ids", gpus=2)).output()) == gpus


def ps_and_the_metrics_name_a_pod_until_its_deletion_frees_its_memory(site: Site) -> None:
    keys = site.secret()

    def metrics() -> str:
        slices = site.system("get", "endpointslices", "-l=kubernetes.io/service-name=outboard-metrics", "-o=json")
        (endpoints,) = json.loads(slices)["items"]
        plain = socket.create_connection((endpoints["endpoints"][0]["addresses"][0], endpoints["ports"][0]["port"]), 30)
        connection = http.client.HTTPConnection("outboard")
        trust = ssl.create_default_context(cadata=keys["certificate.pem"])
        connection.sock = trust.wrap_socket(plain, server_hostname="outboard")
        connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {keys['metrics-token']}"})
        return connection.getresponse().read().decode()

    # What a pod calls itself is not its name.
    pod = site.start("trainer", "puppet", hostname="other").ready()
    assert pod.ask("hold=64 check") == ["ok", "ok"]
    assert re.search(r" pod:team/trainer .* other:\d+ +puppet", table := site.operator("ps")), table
    assert site.sessions()["pod:team/trainer"]["link"] == "shared-memory"
    series = r'outboard_tenant_memory_bytes\{tenant="pod:team/trainer",namespace="team",pod="trainer",gpu="\d"\} (\d+)'
    assert (found := re.search(series, page := metrics())) and int(found[1]) >= 64 << 20, page
    pod.kubectl("delete")
    wait_for("its memory is free", lambda: [gpu["used_bytes"] for gpu in site.gpus()] == [0, 0])
    wait_for("its token and its series are gone", lambda: not site.pod_tokens() and "trainer" not in metrics())


def running_pods_survive_a_restart_of_the_kubelet_and_of_the_plugin(site: Site) -> None:
    pod, doomed = site.start("steady", "sharer", terms={"memory": "96M"}), site.start("doomed", "puppet")
    assert pod.ready().ask("plain=64 work=3") == ["ok", "ok"] and doomed.ready()
    session = site.sessions()["pod:team/steady"]["id"]

    def goes_on(newcomer: str) -> None:
        assert site.create(newcomer, container("main", "probe 8")).output() == "900 1 64\n"
        assert pod.ask("work=3 verify plain=64") == ["ok", "ok", "error 2"]
        assert site.sessions()["pod:team/steady"]["id"] == session and pod.shell("probe 9") == "900 1 81\n"
        assert pod.status()["containerStatuses"][0]["restartCount"] == 0

    def registrations() -> int:
        try:
            return site.system("logs", "daemonset/outboard-plugin").count("offering")
        except RigError:
            return 0

    before = registrations()
    site.cluster.start_kubelet()
    wait_for("the plugin registers again", lambda: registrations() > before)
    site.await_shares(GPUS * SHARES)
    goes_on("after-kubelet")

    site.system("delete", "daemonset/outboard-plugin", "--cascade=foreground")
    site.await_shares(0)
    assert pod.ask("work=3 verify") == ["ok", "ok"]
    doomed.kubectl("delete")
    keys = site.secret()
    site.install()
    assert site.secret() == keys and "pod:team/doomed" not in site.pod_tokens()
    goes_on("after-plugin")


def health_follows_the_server(site: Site) -> None:
    pod = site.start("patient", "puppet").ready()
    site.operator("drain")
    site.await_shares(0)
    assert pod.ask("check") == ["ok"]
    site.operator("drain", "--cancel")
    site.await_shares(GPUS * SHARES)

    site.system("delete", "daemonset/outboard-server", "--cascade=foreground")
    site.await_shares(0)
    waiting = site.create("waiting", container("main", "probe 3"))
    # As if the node's disk had been replaced.
    Path("/var/lib/outboard-server/tokens.json").unlink()
    site.install()
    assert waiting.output() == "900 1 9\n" and pod.shell("probe 4") == "900 1 16\n"


def a_bad_annotation_is_in_the_pods_status_and_events_until_it_is_mended(site: Site) -> None:
    bad = {"memory": ("lots", "not a size"), "weight": ("11", "from 1 to 10"), "memroy": ("1G", "is not known")}
    pods = {name: site.start(f"bad-{name}", "puppet", terms={name: value}) for name, (value, _) in bad.items()}
    for name, (_, cause) in bad.items():
        assert f"outboard.dev/{name} " in (message := complaint(pods[name])) and cause in message, message
    wait_for("an event says so", lambda: "not a size" in pods["memory"].kubectl("describe").partition("Events:")[2])
    wait_for("no pod has a token", lambda: not site.pod_tokens())
    pods["memory"].kubectl("annotate", "--overwrite", "outboard.dev/memory=25%")
    assert pods["memory"].ready().ask("memory") == [f"{GPU_MIB // 4} {GPU_MIB // 4} ok"]


def an_image_that_cannot_load_the_client_says_so(site: Site) -> None:
    unfit = {"musl": images.MUSL, "old": images.OLD_GLIBC}
    for pod in [site.create(name, container("main", "puppet check", image=image)) for name, image in unfit.items()]:
        said = sorted(pod.output().splitlines())
        assert len(said) == 2 and said[0] == "error 34" and said[1].startswith(CANNOT_LOAD), said


def a_sweep_needs_no_pool_and_keeps_to_its_annotations(site: Site) -> None:
    patch = "spec: {template: {metadata: {annotations: {outboard.dev/memory: 32M}}}}"
    (FOLDER / "patch.yaml").write_text(patch)
    options = f"--kubernetes --device-plugin --namespace {TEAM} --image {images.BASE} --patch patch.yaml -k -j 2"
    command = [str(site.program), "map", *options.split(), "--", "sh", "-c", "probe $1; puppet memory", "sh"]
    env = site.cluster.env | {"HOME": str(FOLDER)}
    done = subprocess.run(
        [*command, ":::", "2", "3", "4"], env=env, cwd=FOLDER, text=True, capture_output=True, timeout=300
    )
    assert done.stdout == "".join(f"900 1 {square}\nok\n32 32 ok\n" for square in (4, 9, 16)), done


def a_node_without_gpus_reaches_servers_in_and_outside_the_cluster(site: Site) -> None:
    state = f"--state-dir={FOLDER}/outside"
    command = [
        str(site.program),
        "serve",
        "--simulate=1",
        "--simulate-arch=10.0",
        f"--listen={NODE_ADDRESS}:7010",
        state,
    ]
    with Process(command, site.cluster.env) as outside:
        wait_for("it listens", lambda: "Listening on" in outside.output())
        address = run_tool([site.program, "token", "create", "cluster", "--issuer", state]).strip()
        site.system("create", "secret", "generic", "outside", f"--from-literal=addresses={address}")
        site.install("plugin.externalServersSecret=outside", "plugin.offer=all", "plugin.shares=1", shares=GPUS + 1)
        # The node has a server, so by default it offers no other.
        site.install("plugin.externalServersSecret=outside", "plugin.defaultMemory=128M")
        # There is only one node, so the plugin is told that it is on another.
        name = [
            {
                "op": "replace",
                "path": "/spec/template/spec/containers/0/env/0",
                "value": {"name": "NODE_NAME", "value": "far"},
            }
        ]
        site.system("patch", "daemonset/outboard-plugin", "--type=json", f"--patch={json.dumps(name)}")
        site.await_plugin((GPUS + 1) * SHARES)

        pod = site.start("far", "OUTBOARD_KEEP=1h puppet", gpus=GPUS + 1, restartPolicy="Always").ready()
        assert pod.ask("memory hold=64 check use=2 hold=64 hold=96") == [
            "128 128 ok",
            "ok",
            "ok",
            "ok",
            "ok",
            "error 2",
        ]
        (there,) = json.loads(run_tool([site.program, "ps", "--json", state]))["sessions"]
        assert (there["tenant"], there["link"], site.sessions()["pod:team/far"]["link"]) == (
            "pod:team/far",
            "tls",
            "tls",
        )

        pod.crash()
        wait_for("the crashed container's memory is free", lambda: pod.ask("use=2 hold=96") == ["ok", "ok"])

        old = site.own_pod("server")
        site.system("delete", "pod", old["metadata"]["name"])
        wait_for("new programs find the server's new address", lambda: pod.shell("probe 6") == "900 3 36\n")
        assert site.own_pod("server")["status"]["podIP"] != old["status"]["podIP"]
        pod.kubectl("delete")
        wait_for(
            "the token is revoked there too", lambda: "pod:" not in run_tool([site.program, "token", "list", state])
        )
    site.await_shares(GPUS * SHARES)
    site.system("delete", "daemonset/outboard-plugin", "--cascade=foreground")
    site.install()


def the_chart_has_few_privileges_and_refuses_bad_values(site: Site) -> None:
    for component, capabilities in ("server", 0b11100000), ("plugin", 0):
        pod = site.own_pod(component)
        status = site.system("exec", pod["metadata"]["name"], "--", "cat", "/proc/1/status")
        assert f"CapEff:\t{capabilities:016x}\n" in status and "NoNewPrivs:\t1\nSeccomp:\t2\n" in status, status
        assert not {"hostNetwork", "hostPID", "hostIPC"} & set(pod["spec"])
    assert "workers run as user 65534" in site.system("logs", "daemonset/outboard-server")
    logs = "".join(site.system("logs", f"daemonset/outboard-{it}", "--all-containers") for it in ("server", "plugin"))
    assert not any(site.secret()[f"{role}-token"] in logs for role in ("issuer", "metrics"))
    for namespace, verbs in (TEAM, ["get"]), (SYSTEM, ["get", "list"]):
        account = f"--as=system:serviceaccount:{SYSTEM}:outboard-plugin"
        rules = site.cluster.kubectl("auth", "can-i", "--list", f"--namespace={namespace}", account)
        own = re.findall(r"(?m)^(?!selfsubject|Resources)(\S+) .*\[(.*)\]$", rules)
        assert sorted((kind, it) for kind, its in own for it in its.split()) == [("pods", it) for it in verbs], rules

    real = site.helm("template", "real", str(CHART), "--set=metrics.serviceMonitor.enabled=true,server.hostPort=true")
    assert all(part in real for part in ('runtimeClassName: "nvidia"', "kind: ServiceMonitor", "hostPort: 7462"))
    for setting, part in (
        ("plugin.shraes=2", "shraes"),
        ("plugin.shares=0", "shares"),
        ("server.enabled=false", "no server"),
    ):
        try:
            site.helm("template", "bad", str(CHART), f"--set={setting}")
        except RigError as error:
            assert part in str(error).partition("failed:")[2], error
        else:
            raise AssertionError(f"{setting} was accepted")


def a_secret_of_ones_own_replaces_the_keys_also_with_the_hosts_process_ids(site: Site) -> None:
    state = FOLDER / "own"
    address = run_tool([site.program, "token", "create", "unused", f"--state-dir={state}", "--advertise=unused"])
    key = (state / "key.json").read_text()
    keys = {"key.json": key, "certificate.pem": json.loads(key)["certificate"], "fingerprint": address.strip()[-64:]}
    keys |= {f"{role}-token": secrets.token_hex(24) for role in ("issuer", "metrics")}
    site.system("create", "secret", "generic", "own", *(f"--from-literal={name}={it}" for name, it in keys.items()))
    # The server that is running still has the old keys.
    site.install("existingSecret=own", "server.hostPID=true", shares=0)
    site.operator("token", "revoke", "device-plugin")
    site.system("delete", "pod", site.own_pod("server")["metadata"]["name"])
    site.await_shares(GPUS * SHARES)
    assert site.create("user", container("main", "probe 7")).output() == "900 1 49\n"
    assert json.loads(site.operator("dashboard", "--json"))["dashboards"][0]["fingerprint"] == keys["fingerprint"]
    assert site.own_pod("server")["spec"]["hostPID"] and "outboard-keys" not in site.system("get", "secrets")


CASES = [
    an_unmodified_image_computes_whatever_its_library_path,
    pods_that_exceed_a_gpu_together_all_finish_right,
    annotations_set_a_limit_and_a_weight_that_the_pod_cannot_change,
    a_request_for_two_gets_two_different_gpus,
    ps_and_the_metrics_name_a_pod_until_its_deletion_frees_its_memory,
    running_pods_survive_a_restart_of_the_kubelet_and_of_the_plugin,
    health_follows_the_server,
    a_bad_annotation_is_in_the_pods_status_and_events_until_it_is_mended,
    an_image_that_cannot_load_the_client_says_so,
    a_sweep_needs_no_pool_and_keeps_to_its_annotations,
    a_node_without_gpus_reaches_servers_in_and_outside_the_cluster,
    *cluster_claims.CASES,
    the_chart_has_few_privileges_and_refuses_bad_values,
    # Last, as it leaves other keys behind.
    a_secret_of_ones_own_replaces_the_keys_also_with_the_hosts_process_ids,
]


@contextmanager
def cases(cluster: Cluster, outboard: Path) -> Iterator[dict[str, Callable[[], None]]]:
    FOLDER.mkdir()
    podman, site = images.build(cluster, outboard), Site(cluster, images.FOLDER / "outboard")
    for image in images.SERVER, images.BASE, images.MUSL, images.OLD_GLIBC:
        podman.give_to_node(image)
    cluster.kubectl("create", "namespace", TEAM)

    def run(case: Callable[[], None]) -> None:
        try:
            case()
        except Exception:
            report = f"""kubectl get pods --all-namespaces; kubectl get events --all-namespaces | tail -n 20
                for part in server plugin; do kubectl logs -n {SYSTEM} daemonset/outboard-$part --tail 20; done"""
            subprocess.run(["sh", "-c", report], env=cluster.env, timeout=120)
            raise
        finally:
            site.clear()

    run(site.install)
    yield {case.__name__: partial(run, partial(case, site)) for case in CASES}
    site.helm("uninstall", "outboard")
