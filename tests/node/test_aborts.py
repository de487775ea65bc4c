"""The real agent leaves the status of its task, which the supervisor has started, as it finds it."""

from tests.node.real_agent import Vm


def test_an_abort_in_the_agents_first_second_ends_the_task(tmp_path, sandbox):
    vm = Vm(tmp_path, sandbox)
    vm.start("import time; time.sleep(20)")
    # As the server leaves a task whose worker is alive.
    sandbox.call("tasks.started", {"task": vm.claim.task, "status_message": "stopping", "force": True})
    assert vm.finish().task()["status"] == "stopped"


def test_a_task_that_runs_is_never_started_again(tmp_path, sandbox):
    vm = Vm(tmp_path, sandbox)
    vm.start(
        "import os; from clearml_agent import APIClient\n"
        "assert APIClient().tasks.get_by_id(os.environ['CLEARML_TASK_ID']).status_reason == 'taken'"
    )
    sandbox.call("tasks.started", {"task": vm.claim.task, "status_reason": "taken", "force": True})
    assert vm.finish().task()["status"] == "completed", vm.console()
