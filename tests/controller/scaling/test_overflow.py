"""The cloud takes only what other workers leave, and a boot that is no longer needed is called off."""

from tests.support.daemon import Daemon


def test_idle_workers_of_the_users_own_take_what_they_can_and_the_cloud_the_rest(make_model):
    model = make_model()
    office = [Daemon(model, f"office:{number}", "train") for number in range(2)]
    model.run(1)
    tasks = model.enqueue(3, seconds=100)
    assert 10 <= model.run_until(lambda: model.cloud_vms) <= 13
    model.run_until(lambda: all(task.completed for task in tasks))
    assert (len(model.cloud_vms), [len(daemon.taken) for daemon in office]) == (1, [1, 1])


def test_idle_vm_leaves_new_tasks_to_them_and_so_times_out(make_model):
    model = make_model(idle_timeout="4m")
    node = model.idle_vm()
    daemon = Daemon(model, "office:0", "train")
    model.run(62)
    for _ in range(7):
        model.enqueue(seconds=20)
        model.run(31)
    assert (len(daemon.taken), bool(node.cloud_vm.ended_at), len(model.cloud_vms)) == (7, True, 1)


def test_backlog_is_worked_off_without_a_pause(make_model):
    model = make_model(max=1)
    Daemon(model, "office:0", "train")
    tasks = model.enqueue(seconds=1000) + model.enqueue(4, seconds=20)
    model.run_until(lambda: tasks[-1].completed)
    assert tasks[-1].started_at - tasks[1].started_at <= 3 * 21


def test_worker_that_takes_nothing_only_delays_the_launch(make_model):
    model = make_model(head_start="30s")
    queue = model.server.call("queues.get_all", name="train")["queues"][0]["id"]
    model.server.call("workers.register", worker="stuck:0", queues=[queue])
    model.enqueue()
    assert 30 <= model.run_until(lambda: model.cloud_vms) <= 33


def test_nothing_is_delayed_for_workers_of_other_queues_or_with_no_head_start(make_model):
    model = make_model(pools={"gpu": {}, "cpu": {"queues": ["small"], "head_start": "0s"}})
    Daemon(model, "office:0", "small")
    model.enqueue(), model.enqueue(2, queue="small")
    assert (
        model.run_until(
            lambda: {cloud_vm.instance.tags["autoscaler-pool"] for cloud_vm in model.cloud_vms} == {"gpu", "cpu"}
        )
        <= 3
    )


def test_newest_boots_are_cancelled_once_their_tasks_are_gone(make_model):
    model = make_model(boot_s=180)
    [kept] = model.enqueue()
    model.run(20)
    for task in model.enqueue(2):
        model.timeline.after(20, lambda task=task: model.server.call("tasks.dequeue", task=task.id))
    assert 50 <= model.run_until(lambda: len(model.endings()) == 2) <= 54
    model.run_until(lambda: kept.completed)
    assert (model.endings(), model.cloud_vms[0].ended_at) == (["not-needed"] * 2, None)


def test_cancelled_boot_is_no_failure_and_the_next_launch_does_not_wait(make_model):
    model = make_model(boot_s=180)
    [task] = model.enqueue()
    model.run(5)
    model.server.call("tasks.dequeue", task=task.id)
    model.run_until(model.endings)
    model.enqueue()
    assert model.run_until(lambda: len(model.cloud_vms) == 2) <= 3


def test_boot_that_is_needed_again_within_half_a_minute_goes_on(make_model):
    model = make_model(boot_s=180)
    for _ in range(5):
        [task] = model.enqueue()
        model.run(5)
        model.server.call("tasks.dequeue", task=task.id)
        model.run(24)
    assert (len(model.cloud_vms), model.endings()) == (1, [])


def test_boots_for_min_and_spare_slots_are_needed(make_model):
    model = make_model(boot_s=180, pools={"gpu": {"min": 2}, "cpu": {"queues": ["small"], "spare_slots": 1}})
    model.run(200)
    assert (len(model.cloud_vms), model.endings()) == (3, [])
