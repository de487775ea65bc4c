"""Our calls against the sandbox, or against the real server that AUTOSCALER_TEST_CLEARML names.

Its value is http://ACCESS_KEY:SECRET_KEY@127.0.0.1:PORT. The tests leave queues and projects behind there.
"""

import base64
import os
import time
import uuid
from datetime import timedelta
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest

from autoscaler.clearml import fleet_project
from autoscaler.clearml.fleet_project import FleetProject
from autoscaler.clearml.fleet_record import FleetRecord
from autoscaler.clearml.lineage import read_relatives
from autoscaler.clearml.messages import Control, DrainRequest, Heartbeat
from autoscaler.clearml.queues import create_queue, queue_length, queues_served_by_others, read_entries, read_queues
from autoscaler.clearml.session import ClearMLError, Refused, Session, get_all
from autoscaler.clearml.tasks import end_task, interrupted_tasks, put_back, read_tasks, requeue, tasks_in_no_queue
from autoscaler.config import Connection
from autoscaler_node.clearml.api import ApiError
from autoscaler_node.clearml.mailbox import Mailbox, exactly, project_name
from autoscaler_node.settings import QueueSettings
from autoscaler_node.supervisor.journal import Claim
from autoscaler_node.supervisor.orphan import OrphanWatch
from autoscaler_node.supervisor.other_claims import OtherClaims
from autoscaler_node.supervisor.runner import PostMortem
from autoscaler_node.supervisor.settlement import HANDED_BACK, Settler
from autoscaler_node.supervisor.tasks import Tasks, reclaim
from tests.support.commands import wait_for


@pytest.fixture
def server(sandbox):
    url = urlsplit(os.environ.get("AUTOSCALER_TEST_CLEARML") or sandbox.url.replace("//", "//any:any@"))
    address = url._replace(netloc=url.netloc.rpartition("@")[2]).geturl()
    session = Session(
        Connection(api_server=address, access_key=unquote(url.username), secret_key=unquote(url.password))
    )
    yield session
    session.close()


@pytest.fixture
def name():
    return f"t-{uuid.uuid4().hex[:10]}"


def enqueue(server, queue):
    task = server.call("tasks.create", name="job", type="training")["id"]
    server.call("tasks.enqueue", task=task, queue_name=queue)
    return task


def mailbox(server, fleet, vm):
    return Mailbox(server, fleet, {"pool": "gpu", "cloud": "aws", "launch": "abc", "vm": vm, "worker": f"w:{vm}"})


def test_queue_names_are_matched_exactly(server, name):
    wanted = f"{name} (a+b).é"
    for queue in [wanted, wanted, f"{wanted}100", f"x{wanted}", wanted.upper(), wanted.replace(".", "x")]:
        create_queue(server, queue)
    assert list(read_queues(server, [wanted, f"{name}-missing"], 5)) == [wanted]


@pytest.mark.parametrize(("cap", "read"), [(0, 1), (3, 3), (9, 5)])
def test_queue_reads_are_capped(server, name, cap, read):
    tasks = [enqueue(server, name) for _ in range(5)]
    queue = read_queues(server, [name], cap)[name]
    assert (queue.tasks, queue_length(server, queue)) == (tasks[:read], 5)


def test_reading_creates_nothing(server, name):
    assert FleetProject(server, name).read() == ([], FleetRecord())
    assert not get_all(server, "projects", name=exactly(project_name(name)))


@pytest.mark.integration
def test_more_than_500_mailboxes_are_read_and_then_only_the_changed(server, name, monkeypatch):
    monkeypatch.setattr(fleet_project, "OVERLAP", timedelta(0))
    mailboxes = [mailbox(server, name, f"i-{number}") for number in range(510)]
    for box in mailboxes:
        box.write(state={"phase": "ready"})
    project = FleetProject(server, name)
    assert len({report.status.vm for report in project.read()[0]}) == 510
    mailboxes[7].write(state={"phase": "active"})
    changed = project.read()[0]
    assert len(changed) < 5
    assert (changed[-1].status.vm, changed[-1].status.phase) == ("i-7", "active")
    assert len(project.read(everything=True)[0]) == 510


def test_control_reaches_the_vm_and_leaves_its_state_alone(server, name):
    box, project = mailbox(server, name, "i-1"), FleetProject(server, name)
    box.write(state={"phase": "ready", "added_in_a_later_release": 1})
    [report], _ = project.read()
    assert project.write_control(report.mailbox, Control(admit=True))
    items = box.read()
    assert (items["control"]["admit"], items["state"]["phase"]) == (True, "ready")
    project.delete(report.mailbox)
    project.delete(report.mailbox)
    assert not project.write_control(report.mailbox, Control())
    assert box.read() == {}


def test_garbled_mailbox_hides_no_other(server, name):
    for vm in ("i-1", "i-2"):
        mailbox(server, name, vm).write(state={"phase": "ready"})
    reports, _ = FleetProject(server, name).read()
    server.call("tasks.edit_configuration", task=reports[0].mailbox, configuration=[{"name": "state", "value": "?"}])
    assert [report.status.vm for report in FleetProject(server, name).read()[0]] == [reports[1].status.vm]


def test_commands_and_the_controller_share_the_record(server, name):
    controller, command = FleetProject(server, name), FleetProject(server, name)
    heartbeat = Heartbeat(host="here", version="1", at=1.5)
    down = command.ask_down(force=True)
    command.ask_drain(DrainRequest(pool="gpu"))
    controller.write_heartbeat(heartbeat)
    record = controller.read()[1]
    assert (record.heartbeat, record.down, *record.drains.values()) == (heartbeat, down, DrainRequest(pool="gpu"))
    for request in ("down", *record.drains):
        command.withdraw(request)
    assert controller.read()[1] == FleetRecord(heartbeat=heartbeat)


def test_bundle_is_stored_once_and_comes_back_whole(server, name):
    project, archive = FleetProject(server, name), bytes(range(256)) * 4096
    task, old = project.store_bundle(archive, "new"), project.store_bundle(b"old", "old")
    assert project.store_bundle(archive, "new") == task
    project.delete_bundles(but={"new"})
    [stored] = get_all(server, "tasks", id=[task, old])
    assert base64.b64decode(stored["configuration"]["bundle"]["value"]) == archive


def test_popped_task_is_found_stranded_and_put_back_at_the_front(server, name):
    first, second = enqueue(server, name), enqueue(server, name)
    queue = read_queues(server, [name], 5)[name].id
    assert not tasks_in_no_queue(server, [queue])
    server.call("queues.get_next_task", queue=queue)
    [((task, queued_at), found_for)] = tasks_in_no_queue(server, [queue]).items()
    assert (task, found_for) == (first, queue)
    assert put_back(server, first, queued_at, queue)
    assert read_queues(server, [name], 5)[name].tasks == [first, second]


def as_on_a_vm(server):
    def call(endpoint, **body):
        try:
            return server.call(endpoint, **body)
        except Refused as refusal:
            raise ApiError(str(refusal), 400, refusal.subcode) from None

    return SimpleNamespace(call=call)


def started_on(server, queue_name, worker):
    supervisor = Tasks(as_on_a_vm(server), worker, [QueueSettings(queue_name, 1)])
    [queue] = supervisor.queues_with_work()
    supervisor.show_worker()
    claim = Claim(supervisor.pop(queue, queue.first), queue.id, [0], worker, 0, pid=1)
    supervisor.mark_started(claim, supervisor.status(claim))
    supervisor.confirm_run(claim)
    claim.note_start(supervisor.status(claim))
    return supervisor, claim


def test_task_behind_the_head_is_taken_for_its_image_by_only_one_worker(server, name):
    create_queue(server, name)
    first = enqueue(server, name)
    second = server.call("tasks.create", name="job", type="training", container={"image": "torch:2 --ipc=host"})["id"]
    server.call("tasks.enqueue", task=second, queue_name=name)
    quick, slow = (Tasks(as_on_a_vm(server), f"{name}-{number}", [QueueSettings(name, 1)]) for number in range(2))
    [queue] = quick.queues_with_work(10)
    assert quick.images.of(queue.id, queue.entries) == ["", "torch:2"]
    assert (quick.pop(queue, second), slow.pop(queue, second)) == (second, None)
    assert read_entries(server, queue.id, 10) == [first]
    assert [task["status"] for task in read_tasks(server, [second])] == ["queued"]


def settle(supervisor, claim):
    return Settler(supervisor, SimpleNamespace(post_mortem=lambda claim: PostMortem()), lambda: None).settle(claim)


def cut_off(server, worker):
    return [task for task in interrupted_tasks(server, stopped_since=server.now() - 3600) if task.worker == worker]


def test_cut_off_task_is_requeued_at_the_front_and_counted(server, name):
    task, other = enqueue(server, name), enqueue(server, name)
    for number in (1, 2):
        supervisor, claim = started_on(server, name, f"{name}-{number}")
        supervisor.ask_to_stop(claim)
        [found] = cut_off(server, claim.worker)
        assert (found.id, found.requeue_number, found.stopped_by_user) == (task, number, False)
        requeue(server, found, found.queue)
        assert read_queues(server, [name], 5)[name].tasks == [task, other]
        assert not cut_off(server, claim.worker)


def read(server, task):
    return server.call("tasks.get_by_id", task=task)["task"]


def half_requeued(server, worker):
    return [task.id for task in cut_off(server, worker) if task.status == "created"]


def running(server, name):
    enqueue(server, name)
    started_on(server, name, name)
    [found] = cut_off(server, name)
    return found


def interrupted(server, before, interruption):
    def call(endpoint, **body):
        if endpoint == before:
            interruption()
        return server.call(endpoint, **body)

    return SimpleNamespace(call=call)


def requeue_halfway(server, task, before="tasks.enqueue"):
    def fail():
        raise ClearMLError("out of reach")

    with pytest.raises(ClearMLError, match="out of reach"):
        requeue(interrupted(server, before, fail), task, task.queue)


@pytest.mark.parametrize("before", ["tasks.edit_hyper_params", "tasks.enqueue"])
def test_half_done_requeue_is_a_draft_that_is_found_and_finished_with_its_results(server, name, before):
    task = running(server, name)
    server.call("tasks.add_or_update_artifacts", task=task.id, artifacts=[{"key": "model", "type": "JSON"}])
    ran = read(server, task.id)
    requeue_halfway(server, task, before)
    [found] = cut_off(server, name)
    assert (found.status, found.requeue_number, half_requeued(server, name)) == ("created", 1, [task.id])
    requeue(server, found, found.queue)
    waiting = read(server, task.id)
    assert (waiting["execution"], waiting["started"]) == (ran["execution"], ran["started"])
    assert (read_queues(server, [name], 5)[name].tasks, half_requeued(server, name)) == ([task.id], [])


@pytest.mark.parametrize("reason", [{}, {"status_reason": "mine"}])
@pytest.mark.parametrize("action", ["dequeue", "reset"])
def test_users_draft_is_never_taken_for_ours_even_after_a_refused_enqueue(server, name, action, reason):
    task = running(server, name)
    requeue(server, task, task.queue)
    server.call(f"tasks.{action}", task=task.id, **reason)
    assert not cut_off(server, name)
    assert not end_task(server, task, "failed", "lost")
    with pytest.raises(Refused):
        server.call("tasks.enqueue", task=task.id, queue="no such queue")
    assert read(server, task.id)["status"] == "created"
    assert not cut_off(server, name)


def test_clone_of_our_draft_is_the_users(server, name):
    task = running(server, name)
    requeue_halfway(server, task)
    clone = server.call("tasks.clone", task=task.id)["id"]
    assert clone not in [found.id for found in interrupted_tasks(server, stopped_since=server.now() - 3600)]


@pytest.mark.parametrize(("action", "status"), [("reset", "created"), ("stop", "stopped")])
def test_draft_that_its_user_takes_over_after_we_found_it_is_not_enqueued(server, name, action, status):
    requeue_halfway(server, running(server, name))
    [found] = cut_off(server, name)
    server.call(f"tasks.{action}", task=found.id)
    with pytest.raises(Refused):
        requeue(server, found, found.queue)
    end_task(server, found, "failed", "lost")
    assert read(server, found.id)["status"] == status


@pytest.mark.parametrize("before", ["tasks.get_all", "tasks.dequeue"])
@pytest.mark.parametrize("ending", ["completed", "failed", "stopped"])
def test_task_that_ends_after_we_found_it_is_left_as_it_ended(server, name, ending, before):
    task = running(server, name)
    ends = interrupted(server, before, lambda: server.call(f"tasks.{ending}", task=task.id, status_reason="its own"))
    with pytest.raises(Refused):
        requeue(ends, task, task.queue)
    assert not end_task(server, task, "failed", "lost")
    assert [read(server, task.id)[field] for field in ("status", "status_reason")] == [ending, "its own"]


def test_task_that_its_user_aborts_after_we_found_it_is_not_requeued(server, name):
    task = running(server, name)
    server.call("tasks.stop", task=task.id)
    with pytest.raises(Refused):
        requeue(server, task, task.queue)


def test_task_that_its_user_runs_elsewhere_after_we_found_it_is_left_to_run(server, name):
    task = running(server, name)
    server.call("tasks.reset", task=task.id, force=True)
    server.call("tasks.enqueue", task=task.id, queue=task.queue)
    started_on(server, name, f"{name}-other")
    with pytest.raises(Refused):
        requeue(server, task, task.queue)
    assert not end_task(server, task, "failed", "lost")
    assert read(server, task.id)["status"] == "in_progress"


def test_draft_whose_queue_was_deleted_is_found_again_and_can_be_failed(server, name):
    task = running(server, name)
    server.call("queues.delete", queue=task.queue)
    with pytest.raises(Refused):
        requeue(server, task, task.queue)
    assert half_requeued(server, name) == [task.id]
    assert end_task(server, task, "failed", "lost")
    assert read(server, task.id)["status"] == "failed"


@pytest.mark.parametrize("reopened", ["as it ended", "after a reset"])
def test_task_that_its_user_has_started_again_is_no_run_of_its_last_worker(server, name, reopened):
    task = running(server, name).id
    server.call("tasks.completed", task=task)
    if reopened == "after a reset":
        server.call("tasks.reset", task=task, force=True)
    time.sleep(0.01)
    server.call("tasks.started", task=task, force=True)
    assert not cut_off(server, name)


def test_count_of_requeues_starts_afresh_when_a_person_enqueues_the_task(server, name):
    task = running(server, name)
    requeue(server, task, task.queue)
    server.call("tasks.reset", task=task.id, force=True)
    server.call("tasks.enqueue", task=task.id, queue=task.queue)
    started_on(server, name, f"{name}-other")
    assert [found.requeue_number for found in cut_off(server, f"{name}-other")] == [1]


def test_vm_finds_the_others_that_have_claimed_a_task(server, name):
    task, other = enqueue(server, name), enqueue(server, name)
    for vm, claimed in (("me", task), ("rival", task), ("bystander", other)):
        mailbox(server, name, vm).write(state={"phase": "active", "tasks": [{"id": claimed}]})
    assert OtherClaims(server, name, "w:me").of(read_tasks(server, [task])[0]) == ["rival"]


def test_reclaimed_task_has_left_its_queue_and_is_a_run_of_its_worker(server, name):
    task = enqueue(server, name)
    reclaim(server, task, name)
    assert (read_queues(server, [name], 5)[name].tasks, [found.id for found in cut_off(server, name)]) == ([], [task])


@pytest.mark.parametrize("status", ["failed", "stopped"])
def test_our_draft_can_be_ended(server, name, status):
    task = running(server, name)
    requeue_halfway(server, task)
    assert end_task(server, task, status, "lost")
    assert (read(server, task.id)["status"], cut_off(server, name)) == (status, [])


def test_only_input_artifacts_outlast_a_reset_and_pass_to_a_clone(server, name):
    task = running(server, name).id
    artifacts = [{"key": "data", "type": "JSON", "mode": "input"}, {"key": "model", "type": "JSON"}]
    server.call("tasks.add_or_update_artifacts", task=task, artifacts=artifacts)
    clone = server.call("tasks.clone", task=task)["id"]
    server.call("tasks.reset", task=task)
    for draft in (task, clone):
        assert [artifact["key"] for artifact in read(server, draft)["execution"]["artifacts"]] == ["data"]


def test_users_stop_is_told_from_ours_whichever_came_first(server, name):
    for order in ("ours first", "theirs first"):
        task = enqueue(server, name)
        supervisor, claim = started_on(server, name, f"{name} {order}")
        if order == "ours first":
            supervisor.ask_to_stop(claim)
        server.call("tasks.stop", task=task)
        supervisor.ask_to_stop(claim)
        [found] = cut_off(server, claim.worker)
        assert found.stopped_by_user
        assert end_task(server, found, "stopped", "lost")
        assert not cut_off(server, claim.worker)
        assert settle(supervisor, claim) == "stopped"


def test_entries_tell_how_long_they_have_waited(server, name):
    task = enqueue(server, name)
    queue = read_queues(server, [name], 5)[name]
    assert queue.tasks_older_than(30, server.now()) == []
    assert queue.tasks_older_than(30, server.now() + 35) == [task]


def test_only_other_workers_make_a_queue_shared(server, name):
    def serve(queue, worker):
        create_queue(server, queue)
        tasks = Tasks(server, worker, [QueueSettings(queue, 1)])
        tasks.queues_with_work()
        tasks.show_worker()
        return tasks

    def shared():
        return {queue for queue in queues_served_by_others(server, f"{name}:") if queue.startswith(name)}

    serve(f"{name}-own", f"{name}:gpu:i-1")
    other = serve(f"{name}-shared", f"{name}-on-prem:0")
    assert shared() == {f"{name}-shared"}
    other.show_worker()
    assert shared() == {f"{name}-shared"}
    other.hide_worker()
    assert shared() == set()


def test_running_task_is_listed_with_its_worker_and_its_last_sign_of_life(server, name):
    def sightings():
        return {(found.id, found.last_update): found.worker for found in cut_off(server, name)}

    task = enqueue(server, name)
    assert not sightings()
    started_on(server, name, name)
    first = sightings()
    assert list(first.values()) == [name]
    assert sightings() == first
    wait_for(lambda: server.call("tasks.ping", task=task) is not None and sightings() != first, 5)
    server.call("tasks.failed", task=task)
    assert not sightings()


def test_vm_loses_its_controller_only_when_the_heartbeat_stands_still(server, name):
    now, project = 0, FleetProject(server, name)
    watch = OrphanWatch(server, name, 60, lambda: now)
    for now in (30, 60, 90, 120):
        project.write_heartbeat(Heartbeat(host="here", version="1", at=now))
        assert not watch.has_lost_controller()
    # A command's request is no sign of a controller.
    project.ask_down(force=False)
    now = 150
    assert not watch.has_lost_controller()
    now = 180
    assert watch.has_lost_controller()


@pytest.mark.parametrize("agent_reported", [True, False])
def test_task_that_is_handed_back_is_requeued(server, name, agent_reported):
    task = enqueue(server, name)
    supervisor, claim = started_on(server, name, name)
    if agent_reported:
        server.call("tasks.failed", task=task, status_reason="worker execution exit code 1")
    claim.out_of_disk = True
    for _ in ("the answer is lost", "it asks again"):
        assert settle(supervisor, claim) == HANDED_BACK
    [found] = cut_off(server, name)
    assert (found.id, found.stopped_by_user) == (task, False)
    requeue(server, found, found.queue)
    assert read_queues(server, [name], 5)[name].tasks == [task]


@pytest.mark.parametrize("ending", ["completed", "stop", "stopped"])
def test_task_that_completed_or_that_its_user_stopped_is_not_handed_back(server, name, ending):
    task = enqueue(server, name)
    supervisor, claim = started_on(server, name, name)
    server.call(f"tasks.{ending}", task=task)
    claim.out_of_disk = True
    assert settle(supervisor, claim) == ("completed" if ending == "completed" else "stopped")


def test_a_move_passes_so_many_tasks_and_a_batch_reaches_each_console(server, name):
    queue = server.call("queues.create", name=name)["id"]
    tasks = [server.call("tasks.create", name=name, type="training")["id"] for _ in range(4)]
    for task in tasks:
        server.call("tasks.enqueue", task=task, queue=queue)
    server.call("queues.get_next_task", queue=queue)
    server.call("queues.move_task_forward", queue=queue, task=tasks[3], count=1)
    assert read_entries(server, queue, 10) == [tasks[1], tasks[3], tasks[2]]
    server.call("queues.move_task_forward", queue=queue, task=tasks[2], count=9)
    with pytest.raises(Refused):
        server.call("queues.move_task_forward", queue=queue, task=tasks[0], count=1)
    assert read_entries(server, queue, 10) == [tasks[2], tasks[1], tasks[3]]

    before = read_relatives(server, tasks)
    server.call("events.add_batch", batch=[{"type": "log", "task": task, "msg": f"é\n{task}"} for task in tasks])
    assert server.call("events.get_task_log", task=tasks[3], batch_size=1)["events"][0]["msg"] == f"é\n{tasks[3]}"
    assert set(read_relatives(server, tasks)) == set(before)
