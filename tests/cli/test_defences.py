"""The defences that take real time to act, as a user meets them. They mostly wait, so they run side by side."""

import os
import shlex
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from autoscaler.config import load_config
from autoscaler.provider import InstanceState
from autoscaler.sandbox import Sandbox
from tests.fakes.ec2 import FakeEc2
from tests.support.commands import autoscaler, events, running, wait_for, wait_for_heartbeats
from tests.support.configs import write_config
from tests.support.local import local_config, quick_pool, stock_daemon, waits_for
from tests.support.tasks import enqueue, hidden_tasks, read_task, status_of

pytestmark = [pytest.mark.integration, pytest.mark.timeout(600)]

# Its end takes the mounts and every process with it.
PRIVATE_MACHINE = ["unshare", "--map-root-user", "--mount", "--pid", "--mount-proc", "--kill-child"]
FILLS_THE_DISK_ONCE = """
import os, pathlib, shutil
home, runs = pathlib.Path(os.environ["AUTOSCALER_LOCAL_VM"]), pathlib.Path(os.environ["RUNS"])
assert shutil.disk_usage(home).total <= 128 * 2**20, "this is not the small disk"
with runs.open("a") as file:
    print(home.name, file=file)
with (home / "checkpoint").open("wb") as file:
    while len(runs.read_text().split()) == 1:
        file.write(bytes(2**20))
"""

SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


@contextmanager
def fake_ec2():
    """With the environment that leads a command to it, as the scenarios share this process's own."""
    with FakeEc2() as ec2:
        yield ec2, os.environ | {"AWS_ENDPOINT_URL": ec2.url}


def config_in(folder, sandbox, **pool):
    folder.mkdir()
    return write_config(folder, url=sandbox.url, **pool)


def wait_for_first_heartbeat(sandbox):
    wait_for(lambda: any("heartbeat" in task["configuration"] for task in hidden_tasks(sandbox, "fleet")))


def vm_of(sandbox, task):
    return read_task(sandbox, task)["last_worker"].rpartition(":")[2]


@scenario
def second_controller_is_refused_and_the_first_carries_on(folder, sandbox):
    first, second = config_in(folder / "first", sandbox), config_in(folder / "second", sandbox)
    with fake_ec2() as (ec2, env), running(first, env) as service:
        wait_for_first_heartbeat(sandbox)
        refusal = autoscaler("run", second, status=2, env=env).stderr.splitlines()[-1]
        assert refusal.startswith("fleet acme already has a controller, on ")
        enqueue(sandbox)
        wait_for(lambda: events(first, "vm-booting"))
        assert (service.poll(), len(ec2.instances)) == (None, 1)


@scenario
def restart_in_the_same_place_does_not_stand_by_even_without_its_database(folder, sandbox):
    config = write_config(folder, url=sandbox.url)
    with fake_ec2() as (ec2, env):
        for start in (1, 2, 3):
            for file in folder.glob("acme.db*") if start == 3 else ():
                file.unlink()
            enqueue(sandbox)
            with running(config, env):
                wait_for(lambda start=start: len(ec2.instances) == start)
        assert (len(events(config, "started")), events(config, "standing-by"), len(ec2.instances)) == (3, [], 3)


@scenario
def signal_ends_the_wait_and_a_controller_elsewhere_takes_over_from_a_killed_one(folder, sandbox):
    first = config_in(folder / "first", sandbox)
    with fake_ec2() as (ec2, env):
        enqueue(sandbox)
        with running(first, env):
            wait_for(lambda: ec2.instances)
        for stop in (signal.SIGINT, signal.SIGTERM):
            impatient = config_in(folder / stop.name, sandbox)
            with running(impatient, env) as service:
                wait_for(lambda config=impatient: events(config, "standing-by"))
                service.send_signal(stop)
                assert service.wait(30) == 0
            assert (len(events(impatient, "stopped")), events(impatient, "started")) == (1, [])
        second = config_in(folder / "second", sandbox)
        enqueue(sandbox)
        with running(second, env):
            wait_for(lambda: len(ec2.instances) > 1)
        assert (len(events(second, "standing-by")), len(ec2.instances)) == (1, 2)


@scenario
def frozen_controller_that_was_replaced_exits_and_launches_nothing(folder, sandbox):
    first, second = config_in(folder / "first", sandbox, max=10), config_in(folder / "second", sandbox, max=1)
    with fake_ec2() as (ec2, env), running(first, env) as frozen:
        wait_for_first_heartbeat(sandbox)
        frozen.send_signal(signal.SIGSTOP)
        for _ in range(3):
            enqueue(sandbox)
        with running(second, env) as successor:
            wait_for(lambda: ec2.instances, 150)
            frozen.send_signal(signal.SIGCONT)
            assert frozen.wait(30) == 2
            wait_for_heartbeats(sandbox, 1)
            assert (successor.poll(), len(ec2.instances), events(first, "launch")) == (None, 1, [])
    assert "has taken over fleet acme" in events(first, "ousted")[0]["message"]


@scenario
def stock_daemon_has_the_first_chance_and_a_vm_takes_the_overflow(folder, sandbox):
    sandbox.call("queues.create", {"name": "train"})
    token = sandbox.call("auth.login", {"expiration_sec": 600})["token"]
    # Slower to look than the controller, which would win without the head start.
    with (
        stock_daemon(folder / "on-prem", sandbox.url, token, "train", worker="on-prem", poll_s=5),
        local_config(folder, sandbox.url, {"gpu": quick_pool(head_start="15s")}) as config,
        running(config),
    ):
        wait_for(lambda: events(config, "started") and sandbox.call("workers.get_all")["workers"])
        alone = enqueue(sandbox)
        wait_for(lambda: status_of(sandbox, alone) == "completed")
        wait_for(lambda: "task" not in sandbox.call("workers.get_all")["workers"][0])
        assert not events(config, "launch")

        held, overflow = enqueue(sandbox, source=waits_for(folder / "never")), enqueue(sandbox)
        wait_for(lambda: status_of(sandbox, overflow) == "completed", 150)
        [vm] = load_config(config).provider("here").list()
        assert [vm_of(sandbox, task) for task in (alone, held, overflow)] == ["on-prem", "on-prem", vm.id]
        assert len(events(config, "launch")) == 1


@scenario
def with_the_controller_killed_idle_vms_end_and_a_busy_one_finishes_first(folder, sandbox):
    def pool(queue, spot):
        machines = [{"cloud": "here", "type": "local", "spot": spot}]
        return quick_pool(queues=[queue], machines=machines, min=1, max=1, idle_timeout="1s", orphan_timeout="30s")

    pools = {"idle": pool("idle", False), "spot": pool("spot", True), "busy": pool("train", False)}
    task = enqueue(sandbox, source=waits_for(folder / "go"))
    with local_config(folder, sandbox.url, pools) as config:
        with running(config):
            wait_for(lambda: status_of(sandbox, task) == "in_progress" and len(events(config, "vm-idle")) >= 3)
        killed_at, provider = time.monotonic(), load_config(config).provider("here")

        def still_running():
            time.sleep(0.5)
            return [instance.id for instance in provider.list() if instance.state is InstanceState.RUNNING]

        wait_for(lambda: len(still_running()) < 3)
        # The last heartbeat that a VM saw may be older than the kill.
        assert time.monotonic() - killed_at > 15
        wait_for(lambda: still_running() == [vm_of(sandbox, task)])
        (folder / "go").touch()
        wait_for(lambda: not still_running())
        assert status_of(sandbox, task) == "completed"


@contextmanager
def cloud_dropped_with_a_busy_vm(folder, sandbox):
    def config_of(*names):
        clouds = {name: {"provider": "local", "directory": name} for name in names}
        return write_config(folder, url=sandbox.url, clouds=clouds, pools={"gpu": quick_pool()})

    task = enqueue(sandbox, source=waits_for(folder / "go"))
    config = config_of("old", "new")
    old = load_config(config).provider("old")
    try:
        with running(config) as service:
            wait_for(lambda: events(config, "vm-busy"))
            service.terminate()
            service.wait()
        assert len(old.list()) == 1
        yield config_of("new")
        assert (old.list(), status_of(sandbox, task)) == ([], "completed")
    finally:
        old.terminate([instance.id for instance in old.list()])


@scenario
def restarted_controller_removes_the_vms_of_a_dropped_cloud(folder, sandbox):
    with cloud_dropped_with_a_busy_vm(folder, sandbox) as config, running(config):
        wait_for(lambda: events(config, "vm-draining"))
        (folder / "go").touch()
        wait_for(lambda: events(config, "cloud-emptied"))


@scenario
def down_removes_the_vms_of_a_dropped_cloud(folder, sandbox):
    with cloud_dropped_with_a_busy_vm(folder, sandbox) as config:
        (folder / "go").touch()
        assert "has no VMs" in autoscaler("down", config).stdout


@scenario
def task_that_fills_the_disk_is_requeued_and_its_vm_removed(folder, sandbox):
    if subprocess.run([*PRIVATE_MACHINE, "true"], capture_output=True).returncode and os.environ.get("CI") != "true":
        pytest.skip("a small disk needs a mount namespace")
    disk, runs = folder / ".autoscaler", folder / "runs"
    disk.mkdir()
    on_small_disk = ["sh", "-c", f'mount -t tmpfs -o size=128m small {shlex.quote(str(disk))} && "$@"; exit', "sh"]
    # With room for one VM, the second comes when the first has given the disk back.
    pools = {"gpu": quick_pool({"env": {"RUNS": str(runs)}}, max=1)}
    config = write_config(folder, url=sandbox.url, clouds={"here": {"provider": "local"}}, pools=pools)
    task = enqueue(sandbox, source=FILLS_THE_DISK_ONCE)
    with running(config, launcher=[*PRIVATE_MACHINE, *on_small_disk]):
        wait_for(lambda: events(config, "task-requeued"), 150)
        wait_for(lambda: status_of(sandbox, task) == "completed")
    full, fresh = runs.read_text().split()
    assert ([event["vm"] for event in events(config, "vm-gone")], vm_of(sandbox, task)) == ([full], fresh)


@pytest.fixture(scope="module")
def scenarios(request, tmp_path_factory):
    def play(function, folder):
        with Sandbox() as sandbox:
            function(folder, sandbox)

    chosen = [item.callspec.params["function"] for item in request.session.items if item.module is request.module]
    with ThreadPoolExecutor(len(chosen)) as threads:
        yield {one: threads.submit(play, one, tmp_path_factory.mktemp(one.__name__[:30])) for one in chosen}


@pytest.mark.parametrize("function", SCENARIOS)
def test_defence(scenarios, function):
    scenarios[function].result()
