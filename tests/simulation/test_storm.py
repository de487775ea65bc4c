import os
import subprocess
import sys

import pytest

from autoscaler.controller.lease import Lease
from autoscaler.controller.lost_tasks import LostTasks
from autoscaler.controller.stranded import Stranded
from autoscaler.controller.succession import Succession
from autoscaler.planning import removal, sizing
from autoscaler.planning.vm import Vm
from autoscaler.simulation.storm.verdict import verdict
from autoscaler_node.supervisor import Supervisor

# For each defence: the promise that rests on it, and what to put in its place.
DEFENCES = {
    "only a VM with no task agrees to drain": (1, Supervisor, "_answer", lambda self, asked: asked and self._drain()),
    "the tasks of a lost VM are requeued": (2, LostTasks, "_settle", lambda self, task, vm: None),
    "a task is requeued only once its VM is known to be gone": (
        1,
        Vm,
        "may_have_left_tasks",
        property(lambda vm: not vm.tasks_settled and vm.state in ("terminating", "gone")),
    ),
    "stranded tasks are put back": (2, Stranded, "step", lambda self: None),
    "a controller with no store waits for listings": (3, Succession, "uncounted", lambda self: {}),
    "a controller that was replaced gives way": (3, Lease, "check", lambda self: setattr(self, "_confirmed", True)),
    "a silent VM is removed": (3, removal, "given_up_on", lambda vm, pool, now: None),
    "a VM that leaves tasks waiting is no capacity": (4, sizing, "queue_left_waiting", lambda *_: None),
}
# In the same order: a seed that has failed without it. It is tried first, only to save the search.
LIKELY_SEEDS = dict(zip(DEFENCES, (3, 1, 13, 23, 16, 28, 15, 126), strict=True))


@pytest.mark.parametrize("seed", range(20))
def test_no_promise_is_broken(seed):
    assert verdict(seed).failure is None


def test_seed_tells_the_same_story_in_every_process():
    def story(hash_seed):
        command = [sys.executable, "-m", "autoscaler.simulation.storm", "--seed", "3"]
        return subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": hash_seed}, text=True)

    first = story("1")
    assert first == story("2")
    assert "FAULT" in first


@pytest.mark.system
@pytest.mark.parametrize("defence", DEFENCES)
def test_storms_fail_without(monkeypatch, defence):
    promise, *stand_in = DEFENCES[defence]
    monkeypatch.setattr(*stand_in)
    failures = (verdict(seed).failure or "" for seed in (LIKELY_SEEDS[defence], *range(300)))
    failure = next((one for one in failures if f"promise {promise} is broken" in one), None)
    print(failure)
    assert failure
