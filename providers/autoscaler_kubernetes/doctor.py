"""The checks of `autoscaler doctor`. None of them changes anything."""

from collections import Counter
from collections.abc import Iterator

from autoscaler.provider import AuthFailed, Finding, InvalidRequest, QuotaExceeded
from autoscaler_kubernetes.api import Api
from autoscaler_kubernetes.capacity import why_unfit
from autoscaler_kubernetes.objects import Json
from autoscaler_kubernetes.policy import OPTIONAL, RIGHTS

_SEE_POLICY = "Bind the Role that `autoscaler doctor CONFIG --policy` prints."


def permission_findings(api: Api) -> Iterator[Finding]:
    lacking = [(verb, resource) for resource, verbs in RIGHTS.items() for verb in verbs if not api.may(verb, resource)]
    if needed := ", ".join(f"{verb} {resource}" for verb, resource in lacking if resource not in OPTIONAL):
        yield Finding.failed("", f"in the namespace {api.namespace}, the controller may not {needed}", _SEE_POLICY)
    for verb, resource in lacking:
        if resource in OPTIONAL:
            yield Finding.note("", f"the controller may not {verb} {resource}, so {OPTIONAL[resource]}", _SEE_POLICY)
    if not lacking:
        yield Finding.ok(f"the controller has every right that it needs in the namespace {api.namespace}")


def dry_run_findings(api: Api, pod: Json) -> Iterator[Finding]:
    try:
        api.create("pods", pod, dry_run=True)
    except QuotaExceeded as error:
        yield Finding.note("options", f"no further pod fits now: {error}", "Until one does, the next machine is used.")
    except InvalidRequest as error:
        yield Finding.failed("options", f"the cluster refuses the pod: {error}")
    else:
        yield Finding.ok("the cluster accepts the pod in a dry run, which does not pull its image")


def node_findings(api: Api, spec: Json) -> Iterator[Finding]:
    selector = ",".join(f"{key}={value}" for key, value in spec["nodeSelector"].items())
    try:
        nodes = api.items("nodes", labelSelector=selector)
    except AuthFailed as error:
        if not error.signed_in:
            raise
        yield Finding.unchecked("the controller may not list nodes", "`autoscaler probe` starts a pod and finds out.")
        return
    faults = Counter(why_unfit(spec, node) for node in nodes)
    remedy = "That works only if a cluster autoscaler adds such a node."
    if faults[None]:
        yield Finding.ok(f"the pod fits {faults[None]} of the cluster's nodes, by their labels, sizes and taints")
    elif nodes:
        why = ", ".join(f"{count} with {fault}" for fault, count in faults.items())
        yield Finding.note("options", f"no node fits the pod: of those that match, there are {why}", remedy)
    else:
        message = f"no node has the labels {selector}" if selector else "the cluster has no nodes"
        yield Finding.note("options.node_selector", message, remedy)
