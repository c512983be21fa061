"""The cases of the driver for claims, which run among those of the device plugin."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .cluster import wait_for
from .cluster_chart import GPU_MIB, GPUS, SHARES, TEAM, Pod, Site, container, taking_orders
from .cluster_containers import uuids_listed, uuids_seen

DEVICE = 'device.attributes["outboard.dev"]'
MEMORY = 'device.capacity["outboard.dev"].memory'


def await_devices(site: Site, count: int) -> None:
    def published() -> int:
        return sum(len(it["spec"]["devices"]) for it in site.cluster.objects("resourceslices"))

    wait_for(f"the node publishes {count} devices", lambda: published() == count)


@contextmanager
def taking_claims(site: Site) -> Iterator[None]:
    site.install("plugin.claims=true")
    await_devices(site, GPUS * SHARES)
    try:
        yield
    finally:
        # A pod with a claim cannot be deleted without the driver.
        site.clear()
        site.install()


def claim(
    site: Site, name: str, selector: str = "true", count: int = 1, parameters: dict[str, object] | None = None
) -> None:
    wanted = {"deviceClassName": "gpu.outboard.dev", "count": count, "selectors": [{"cel": {"expression": selector}}]}
    devices: dict[str, Any] = {"requests": [{"name": "gpu", "exactly": wanted}]}
    if parameters:
        devices["config"] = [{"opaque": {"driver": "outboard.dev", "parameters": parameters}}]
    site.create_object(
        {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceClaim",
            "metadata": {"name": name},
            "spec": {"devices": devices},
        }
    )


def pod_with(site: Site, name: str, script: str, *claims: str) -> Pod:
    main = container("main", script, resources={"claims": [{"name": it} for it in claims]})
    return site.create(name, main, resourceClaims=[{"name": it, "resourceClaimName": it} for it in claims])


def await_event(pod: Pod, cause: str) -> None:
    events = ["get", "events", f"--namespace={TEAM}", f"--field-selector=involvedObject.name={pod.name}"]
    wait_for(f"an event of {pod.name} says {cause!r}", lambda: cause in pod.site.cluster.kubectl(*events))
    assert pod.status()["phase"] == "Pending"


def claims_get_gpus_within_their_limits_and_survive_restarts(site: Site) -> None:
    with taking_claims(site):
        fitting = f'{DEVICE}.model.contains("Simulated") && {MEMORY}.compareTo(quantity("128Mi")) >= 0'
        limits = {"memory": "96Mi", "weight": 3, "class": "batch"}
        claim(site, "limited", f"{fitting} && {DEVICE}.index == 1", parameters=limits)
        pod = pod_with(site, "steady", taking_orders("steady", "sharer"), "limited")
        assert pod.ready().ask("plain=64 work=3 verify plain=64") == ["ok", "ok", "ok", "error 2"]
        tenant = "pod:team/claim.limited"
        session, token = site.sessions()[tenant], site.pod_tokens()[tenant]
        assert (session["gpus"][0]["index"], session["process"]["class"], token["weight"]) == (1, "batch", 3)
        # Pods that share a claim share its limit.
        assert pod_with(site, "second", "puppet hold=64 hold=8", "limited").output() == "ok\nerror 2\nok\n"

        def goes_on(newcomer: str) -> None:
            await_devices(site, GPUS * SHARES)
            claim(site, newcomer, count=GPUS)
            assert uuids_seen(pod_with(site, newcomer, "puppet ids", newcomer).output()) == uuids_listed(site.gpus())
            assert pod.ask("work=3 verify") == ["ok", "ok"] and pod.shell("probe 9") == "900 1 81\n"
            assert site.sessions()[tenant]["id"] == session["id"]

        site.system("delete", "pod", site.own_pod("plugin")["metadata"]["name"])
        site.await_plugin()
        goes_on("after-driver")
        site.cluster.start_kubelet()
        goes_on("after-kubelet")
        pod.kubectl("delete")
        wait_for("released claims lose their tokens", lambda: not site.pod_tokens() and not site.sessions())


def a_claim_that_cannot_be_met_stays_pending_with_an_event_that_says_why(site: Site) -> None:
    with taking_claims(site):
        bad: dict[str, tuple[dict[str, object], str]] = {
            "model": ({}, "cannot allocate all claims"),
            "large": ({"memory": f"{2 * GPU_MIB}Mi"}, f"its GPU has {GPU_MIB} MiB"),
            "urgent": ({"class": "interactive"}, "no class above normal"),
            "typo": ({"memroy": "1G"}, "the parameter memroy is not known"),
        }
        for name, (parameters, _) in bad.items():
            claim(site, name, "true" if parameters else f'{DEVICE}.model.contains("H100")', parameters=parameters)
        pods = {name: pod_with(site, f"bad-{name}", "probe 2", name) for name in bad}
        for name in "one", "other":
            claim(site, name)
        assert "can use only one" in pod_with(site, "twice", "probe 2", "one", "other").output()
        for name, (_, cause) in bad.items():
            await_event(pods[name], cause)
        site.operator("drain")
        await_devices(site, 0)
        site.operator("drain", "--cancel")
        await_devices(site, GPUS * SHARES)


CASES = [
    claims_get_gpus_within_their_limits_and_survive_restarts,
    a_claim_that_cannot_be_met_stays_pending_with_an_event_that_says_why,
]
