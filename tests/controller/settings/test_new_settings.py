"""Settings that cannot boot must not empty a pool."""

import pytest

from autoscaler.provider import QuotaExceeded
from autoscaler.simulation.cloud import ModelProvider
from tests.controller.prices import machine

CUDA = {"agent": {"cuda": "12.4"}}
CHANGES = {
    "agent": lambda pool: {"gpu": pool | CUDA},
    "type": lambda pool: {"gpu": pool | {"machines": [machine("g5.12xlarge")]}},
    "queues": lambda pool: {"gpu": pool | CUDA | {"queues": ["train", "more"]}},
    "name": lambda pool: {"renamed": pool | CUDA},
}


def break_boots(model):
    """Returns what mends them."""
    boot, failure = model.boot, {"phase": "failed", "step": "agent", "error": "no such version"}
    model.boot = lambda node: model.timeline.after(10, lambda: node.tell(state=failure))
    model.checker.excuse_waits(float("inf"))
    return lambda: setattr(model, "boot", boot)


@pytest.mark.integration
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("keeps", [{"min": 1}, {"idle_timeout": "1h"}], ids=["min", "idle"])
def test_the_old_vm_works_on_until_a_new_one_has_booted(make_model, change, keeps):
    pool = {"max": 2, **keeps}
    model = make_model(**pool)
    old = model.idle_vm()
    mend = break_boots(model)
    model.reconfigure(pools=CHANGES[change](pool))
    model.run(100)
    [task] = model.enqueue()
    model.run_until(lambda: task.completed, limit=60)
    [told] = model.events("settings-failed")
    assert "1 older VM at work" in told.message
    mend()
    model.run_until(lambda: not old.powered)
    assert [node.admitted for node in model.nodes.values()] == [True]


def test_a_slow_first_boot_is_not_called_off_as_needless(make_model):
    model = make_model(boot_s=120, min=1, max=3, idle_timeout="10s")
    old = model.idle_vm()
    model.reconfigure(min=1, max=3, idle_timeout="10s", **CUDA)
    model.run_until(lambda: not old.powered)
    assert (len(model.cloud_vms), [node.admitted for node in model.nodes.values()]) == (2, [True])


def test_an_aged_vm_works_on_while_its_successor_fails_to_boot(make_model):
    model = make_model(min=1, max=2, max_lifetime="10m")
    old = model.idle_vm()
    mend = break_boots(model)
    model.run(650)
    assert old.powered
    assert not model.events("vm-draining")
    mend()
    model.run_until(lambda: not old.powered)


def test_the_last_vm_of_a_full_pool_waits_for_the_place_of_another(make_model, monkeypatch):
    monkeypatch.setattr("autoscaler.planning.replacement.UNPROVEN_PATIENCE_S", 30)
    model = make_model(max=2)
    model.busy_vms(2)
    model.reconfigure(max=2, **CUDA)
    model.run(100)
    assert len(model.events("vm-draining")) == 1


def test_at_max_1_the_first_failure_is_told_with_the_way_back(make_model):
    model = make_model(min=1, max=1)
    model.idle_vm()
    break_boots(model)
    model.reconfigure(min=1, max=1, **CUDA)
    model.run_until(lambda: "boot-failed" in model.endings())
    [told] = model.events("settings-failed")
    for words in ("no VM left", "undo the change and reload", "no such version"):
        assert words in told.message


@pytest.mark.parametrize("name", ["gpu", "renamed"])
def test_a_gained_queue_is_served_in_a_pool_that_replaces_no_stale_vm(make_model, name):
    pool = {"min": 1, "max": 1, "replace_at_once": 0}
    model = make_model(**pool)
    model.idle_vm()
    model.reconfigure(pools={name: pool | CUDA | {"queues": ["train", "more"]}})
    model.run(10)
    [task] = model.enqueue(queue="more")
    model.run_until(lambda: task.completed, limit=200)


@pytest.mark.parametrize("quota", [1, 2])
def test_a_pool_that_fills_its_quota_is_still_replaced(make_model, monkeypatch, quota):
    launch = ModelProvider.launch

    def within_quota(provider, request):
        if len(model.nodes) >= quota:
            raise QuotaExceeded("no more GPUs")
        return launch(provider, request)

    monkeypatch.setattr(ModelProvider, "launch", within_quota)
    model = make_model(boot_s=20, min=0, max=4)
    model.checker.excuse_waits(float("inf"))
    model.reconfigure(min=quota, max=4)
    model.run(60)
    old = list(model.nodes.values())
    model.reconfigure(min=quota, max=4, **CUDA)
    model.run_until(lambda: not any(node.powered for node in old) and len(model.nodes) == quota, 900)
