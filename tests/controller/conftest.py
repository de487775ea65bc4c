import pytest

from autoscaler.sandbox.services import ENDPOINTS, task_status


@pytest.fixture
def hasty_watchdog(monkeypatch):
    """It stops a task after 20 minutes, and not after two hours."""
    monkeypatch.setattr("autoscaler.sandbox.lifecycle._WATCHDOG_SILENCE_SECONDS", 1200)


@pytest.fixture(params=["server 2.3", "an older server"])
def any_server(request, monkeypatch):
    """Before 2.3, a task keeps its first `started`, and its last `completed`, when it is started again."""

    def started(state, request):
        task = state.tasks.get(request.required("task", str))
        return {**task_status._move(state, request, "in_progress", started=task.get("started") or state.now())}

    if request.param == "an older server":
        monkeypatch.setitem(ENDPOINTS, "tasks.started", started)
