"""The parts of a worker that differ in a container. tests/system/container runs a whole one."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import venv
import zipfile
from collections import namedtuple
from pathlib import Path

import pytest

from autoscaler.provider import UserDataFormat
from autoscaler_aws.provider import AwsProvider
from autoscaler_node.agent.environment import Agent
from autoscaler_node.boot import gpus
from autoscaler_node.environments import cache, container_settings, layers
from autoscaler_node.environments.cache import Entry, own_folder
from autoscaler_node.host import gpu_slots
from autoscaler_node.host.image_id import image_id
from autoscaler_node.host.machine_stats import MachineStats
from autoscaler_node.host.own_container import OwnContainer
from autoscaler_node.host.shell import Shell
from autoscaler_node.install import trust, uv
from autoscaler_node.install.agent import install_alone
from autoscaler_node.install.pip_settings import PipSettings
from autoscaler_node.packages import eviction, options, shared_cache
from autoscaler_node.packages.layout import Layout
from autoscaler_node.runner.build_ahead import BuildAhead
from autoscaler_node.runner.task_container import settings_of
from tests.node.homes import make_home, with_parameters
from tests.node.stand_ins import nvidia_smi, tools, with_cuda
from tests.node.test_memory import CLAIM, GIB, machine  # noqa: F401
from tests.support.commands import wait_for
from tests.support.user_data import boot, sent

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a container runs Linux")


def pod_home(folder, **settings):
    return with_parameters(make_home(folder, **settings), host="container")


def test_the_script_names_all_that_an_image_lacks_in_its_last_line(tmp_path, monkeypatch):
    monkeypatch.setattr(AwsProvider, "user_data_format", UserDataFormat.CONTAINER)
    monkeypatch.setattr(AwsProvider, "user_data_limit", None)
    monkeypatch.setattr(AwsProvider, "vm_id_script", lambda _: "false")
    (tmp_path / "script").write_bytes(
        sent(boot(tmp_path, machines=[{"cloud": "aws", "type": "g5.xlarge", "image": "ami-0123456789abcdef0"}]))
    )

    def lacks(name, **scripts):
        path = tools(tmp_path / name, git=None, cp="", mkdir="", sed="", **scripts)
        env = {"PATH": path, "SSL_CERT_FILE": "/none", "SSL_CERT_DIR": "/none"}
        done = subprocess.run([shutil.which("bash"), tmp_path / "script"], env=env, capture_output=True, text=True)
        assert done.returncode == 1
        return done.stderr.splitlines()[-1].partition("lacks: ")[2]

    assert lacks("old", python3="exit 1") == "Python 3.9 or later, git, a writable folder in AUTOSCALER_HOME"
    assert lacks("bare", python3="exit 1", python=f'exec {sys.executable} "$@"').startswith(
        "certificate authorities (the package ca-certificates), git"
    )


@pytest.fixture
def init(tmp_path):
    """Starts the real init over stand-ins for stage 1 and the supervisor, which note their start."""
    started = []

    def start(stage1, service="", kept_s=0):
        real = Path(cache.__file__).parents[1]
        for folder, name, source in (("stage1", "stage1", stage1), ("code", "service", service)):
            (package := tmp_path / folder / "autoscaler_node").mkdir(parents=True)
            for module in ("__init__", "home", "container_init"):
                shutil.copy(real / f"{module}.py", package)
            prelude = f"import os, signal, sys, time\nos.chdir(sys.argv[1])\nopen('starts', 'a').write('{name} ')\n"
            (package / f"{name}.py").write_text(prelude + source)
        (tmp_path / "parameters.json").write_text(json.dumps({"kept_if_failed_s": kept_s}))
        command = [sys.executable, "-m", "autoscaler_node.container_init", tmp_path]
        env = {"AUTOSCALER_GRACE_S": "100"}
        started.append(subprocess.Popen(command, cwd=tmp_path / "stage1", env=env))
        wait_for((tmp_path / "starts").exists)
        return started[0]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.parametrize(("stage1", "status"), [("", 0), ("sys.exit(3)", 1)], ids=["probe", "failed"])
def test_a_container_with_no_supervisor_ends_with_its_boot(init, stage1, status):
    assert init(stage1).wait(20) == status


def test_a_booting_container_stops_at_once(init):
    process = init("parent = os.getppid()\nwhile os.getppid() == parent: time.sleep(0.05)")
    process.terminate()
    assert process.wait(20) == 0


def test_a_supervisor_that_misses_the_notice_is_started_again_and_told_the_time_left(init, tmp_path):
    service = """
if ends_at := os.environ.get("AUTOSCALER_ENDS_AT"):
    open("left", "w").write(str(float(ends_at) - time.monotonic()))
    sys.exit(64)
time.sleep(20)
"""
    process = init("os.rename('code', 'bundle'); open('booted.json', 'w').write('true')", service)
    wait_for(lambda: "service" in (tmp_path / "starts").read_text())
    process.send_signal(signal.SIGTERM)
    assert process.wait(20) == 0
    assert (tmp_path / "starts").read_text().split() == ["stage1", "service", "service"]
    assert 80 < float((tmp_path / "left").read_text()) < 100


@pytest.fixture
def check_gpus(tmp_path, monkeypatch):
    """Every node has a GPU on its PCI bus."""
    monkeypatch.setattr(gpus, "_count_on_bus", lambda: 8)
    monkeypatch.setattr(gpus, "AMD_DEVICE", tmp_path / "kfd")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def check(wanted, smi=None, **cuda):
        env = {"PATH": tools(tmp_path / "bin", nvidia_smi=smi)} | with_cuda(tmp_path / "lib")
        home = pod_home(tmp_path / "pod", gpus=wanted, env=env | {f"CUDA_STAND_IN_{k}": v for k, v in cuda.items()})
        gpus.check(home)
        found = home.read(gpu_slots.RECORD)
        return found["devices"], found["cuda_for_builds"], len(found["warnings"])

    return check


@pytest.mark.parametrize(
    ("given", "found"),
    [
        ({"wanted": None, "ERROR": "100"}, (None, None, 0)),
        ({"wanted": 0, "smi": nvidia_smi(8)}, ([], None, 0)),
        ({"wanted": 2, "COUNT": "2"}, (["0", "1"], "12.4", 0)),
        ({"wanted": 2, "smi": nvidia_smi(1), "COUNT": "1"}, (["0"], "12.4", 1)),
    ],
    ids=["cpu", "none-wanted", "no-nvidia-smi", "shares-of-one"],
)
def test_a_pod_has_the_gpus_that_cuda_shows_it(check_gpus, given, found):
    assert check_gpus(**given) == found


def test_a_pod_without_the_gpus_that_it_asked_for_fails_its_boot(check_gpus):
    with pytest.raises(RuntimeError, match=r"asked for 1 GPU.*error 100.*device plugin"):
        check_gpus(1, ERROR="100")


V2 = "0::/\n", "cgroup/memory.events", {"cgroup/memory.max": 2 * GIB, "cgroup/memory.current": GIB // 2}
V1 = (
    "4:memory:/kubepods/pod1/abc\n",
    "cgroup/memory/memory.oom_control",
    {"cgroup/memory/memory.limit_in_bytes": 2 * GIB, "cgroup/memory/memory.usage_in_bytes": GIB // 2},
)


@pytest.mark.parametrize(("own", "events", "sizes"), [V2, V1], ids=["v2", "v1"])
def test_a_kill_for_memory_is_read_from_the_containers_cgroup(machine, tmp_path, own, events, sizes):  # noqa: F811
    if own is V1[0]:
        (tmp_path / "cgroup/cgroup.controllers").unlink()
    for name, text in {"proc/self/cgroup": own, events: "oom_kill_disable 0\noom_kill 1\n", **sizes}.items():
        machine.write(name, str(text))
    home = pod_home(tmp_path / "pod")
    OwnContainer(home).prepare(CLAIM)
    assert not OwnContainer(home).why_killed(CLAIM)
    machine.write(events, "oom_kill 2\n")
    assert "ran out of memory. Its pod may use 2.0 GiB" in OwnContainer(home).why_killed(CLAIM)
    stats = MachineStats(tmp_path, in_container=True)()
    assert (stats["memory_used"], stats["memory_free"]) == (512, 1536)


@pytest.mark.parametrize(
    ("env", "constraints", "sees"),
    [({}, "", True), ({}, "numpy<2", False), ({options.SITE_PACKAGES_VARIABLE: "0"}, "", False)],
)
def test_tasks_see_the_images_packages_as_in_docker_mode(tmp_path, env, constraints, sees):
    home = pod_home(tmp_path, env=env)
    (home.bundle / "constraints.txt").write_text(constraints)
    assert options.conf(home, 0)["agent.package_manager.system_site_packages"] is sees


def test_nothing_is_built_beside_a_running_task(tmp_path):
    ahead = BuildAhead(pod_home(tmp_path), "worker", slots_in_set_up=list, has_task=lambda: True)
    assert not ahead.run_for_image()
    assert not (tmp_path / "build-ahead.log").exists()


def test_an_image_with_musl_gets_the_uv_that_is_built_for_it(tmp_path, monkeypatch):
    for tag in ("manylinux_2_17", "musllinux_1_1"):
        with zipfile.ZipFile(wheel := tmp_path / f"uv-{uv.VERSION}-py3-none-{tag}_x86_64.whl", "w") as archive:
            archive.writestr(f"uv-{uv.VERSION}.data/scripts/uv", tag)
    monkeypatch.setitem(uv.MUSL_SHA256, "x86_64", hashlib.sha256(wheel.read_bytes()).hexdigest())
    monkeypatch.setattr(uv.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(uv.sysconfig, "get_config_var", {"HOST_GNU_TYPE": "x86_64-alpine-linux-musl"}.get)
    env = {"PATH": "", "PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    uv.fetch(Shell(env), PipSettings(env, ""), tmp_path / "uv")
    assert (tmp_path / "uv").read_text() == "musllinux_1_1"


def test_the_images_pip_installs_the_agent_where_there_is_neither_uv_nor_ensurepip(tmp_path, monkeypatch):
    for name in ("clearml_agent", "pip"):
        with zipfile.ZipFile(tmp_path / f"{name}-3.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}/__main__.py", "print('runs')")
            wheel.writestr(f"{name}-3.0.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 3.0\n")
            wheel.writestr(f"{name}-3.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{name}-3.0.dist-info/RECORD", "")
    path = tools(tmp_path / "bin", python=f'case "$*" in *ensurepip*) exit 1;; esac; exec {sys.executable} "$@"')
    monkeypatch.setattr(sys, "executable", f"{path}/python")
    env = {"PATH": path, "PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    monkeypatch.setattr(uv, "VERSION", "0.0.0")
    install_alone(Shell(env), python := tmp_path / "agent/bin/python", "3.0", "")
    assert subprocess.check_output([python, "-m", "clearml_agent"], text=True) == "runs\n"


def test_the_teams_authority_is_added_to_those_of_an_image_whose_python_knows_only_their_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "/none")
    monkeypatch.setattr(trust, "SYSTEM_BUNDLES", [tmp_path / "ca-certificates.crt"])
    (tmp_path / "ca-certificates.crt").write_text("public")
    agent = Agent(with_parameters(pod_home(tmp_path / "pod"), ca_pem="team"))
    agent.write_ca_bundle()
    assert agent.ca_bundle.read_text().split() == ["public", "team"]


@pytest.fixture
def applied(tmp_path, monkeypatch):
    def apply(**container):
        monkeypatch.setattr(os, "environ", os.environ.copy() | {"PYTHONPATH": "/site", "AUTOSCALER_RUN": "ours"})
        settings_of(container).save(tmp_path)
        container_settings.apply(tmp_path)
        return os.environ

    return apply


def test_a_tasks_variables_apply_and_its_other_arguments_are_named_without_their_values(applied, capsys):
    arguments = "--env=B='x y' -eC=1=2 -e PYTHONPATH=/code -e AUTOSCALER_RUN=theirs --privileged -v /secret:/data"
    env = applied(image="acme/train -e A=1", arguments=arguments)
    assert [env[name] for name in ("A", "B", "C", "PYTHONPATH")] == ["1", "x y", "1=2", "/site:/code"]
    assert env["AUTOSCALER_RUN"] == "ours"
    assert capsys.readouterr().out.endswith("the pod: --env AUTOSCALER_RUN, --privileged, --volume\n")


def test_a_setup_script_from_windows_outlives_a_failed_command_and_leaves_its_variables(applied):
    assert applied(setup_shell_script="false\r\nexport A=1\r\n")["A"] == "1"


@pytest.mark.parametrize(
    ("container", "said"),
    [({"setup_shell_script": "exit 0"}, "exited with status 0"), ({"arguments": "-e A='1"}, "No closing quotation")],
)
def test_a_task_does_not_run_without_its_settings(applied, container, said):
    with pytest.raises(SystemExit, match=said):
        applied(**container)


def make_image(root, **files):
    for name, text in ({"usr/bin/python3": "3.11"} | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
        os.utime(root / name, (1, 1))
    return root


def test_an_image_is_known_by_its_files_and_not_by_what_the_runtime_adds(tmp_path):
    added = {"etc/ld.so.cache": "new", "etc/ld.so.conf.d/nvcr-123.conf": "", "tmp/x": "", "data/x": ""}
    plain, running = (
        make_image(tmp_path / "plain", **{"etc/x": ""}),
        make_image(tmp_path / "run", **added | {"etc/x": ""}),
    )
    (running / "usr/libcuda.so.1").symlink_to("libcuda.so.550")
    assert image_id(plain, [], 60) == image_id(running, [running / "data"], 60)
    os.utime(plain / "usr/bin/python3", (2, 2))
    assert image_id(plain, [], 60) != image_id(running, [running / "data"], 60)


@pytest.fixture
def pod(tmp_path, monkeypatch):
    (tmp_path / "volume").mkdir()
    monkeypatch.setenv(shared_cache.VARIABLE, str(tmp_path / "volume"))

    def pod(name, **files):
        monkeypatch.setattr(shared_cache, "ROOT", make_image(tmp_path / name / "image", **files))
        shared_cache.open_for_image(home := pod_home(tmp_path / name / "home"))
        return home

    return pod


def built(home, name):
    entry = Entry(own_folder(Layout(home).cache) / name).hold()
    entry.build_once(lambda draft: (draft / "file").touch(), name)
    return entry


def test_pods_share_a_cache_only_with_their_own_image_and_a_new_kernel_does_not_empty_it(pod):
    first, second, other = pod("first"), pod("second"), pod("other", **{"usr/lib/more": ""})
    assert Layout(first).cache == Layout(second).cache != Layout(other).cache
    entry = built(first, "layer")
    eviction.discard_if_restarted(second, "another-node")
    assert entry.path.exists()
    assert not Layout(first).cache.stat().st_mode & 0o077


def test_an_environment_on_a_volume_is_built_again_the_next_day(pod, monkeypatch):
    folder = own_folder(Layout(pod("first")).cache)

    def is_built_at(moment):
        monkeypatch.setattr(layers.time, "time", lambda: moment)
        environment = layers.LayeredEnvironment(folder, "python", venv.create, inherits=False)
        return environment.add("mylib", lambda reset: reset())

    assert [is_built_at(hour * 3600) for hour in (1, 23, 25)] == [True, False, True]


def test_a_full_volume_loses_only_unused_entries_and_is_left_alone_until_it_has_room(pod, monkeypatch):
    first, other = pod("first"), pod("other", **{"usr/lib/more": ""})
    held, unused = built(other, "held"), built(other, "unused").path
    with monkeypatch.context() as full:
        full.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "total free")(100 * GIB, GIB))
        shared_cache.trim(first)
    assert (held.path.exists(), unused.exists()) == (True, False)
    assert Layout(first).cache == Layout(first).own_cache
    shared_cache.trim(first)
    assert Layout(first).cache != Layout(first).own_cache


def test_a_volume_whose_locks_stay_on_one_node_is_not_used(pod, tmp_path, monkeypatch, capsys):
    (tmp_path / "mounts").write_text(f"files:/cache {tmp_path}/volume nfs rw,nolock,vers=3 0 0\n")
    monkeypatch.setattr(shared_cache, "MOUNTS", tmp_path / "mounts")
    layout = Layout(pod("first"))
    assert layout.cache == layout.own_cache
    assert "mounted with nolock" in capsys.readouterr().out


@pytest.mark.parametrize(("boot_id", "survives"), [("this-node", True), ("lost-node", False)])
def test_downloads_are_discarded_if_their_writer_may_have_lost_power(pod, tmp_path, monkeypatch, boot_id, survives):
    path = built(pod("first"), "uv-1").path
    monkeypatch.setattr(cache, "BOOT_ID", tmp_path / "boot_id")
    cache.BOOT_ID.write_text(boot_id)
    with Entry(path).changing():
        cache.BOOT_ID.write_text("this-node")
        assert (Entry(path).discard_if_damaged(), path.exists()) == (True, True)
        [mark] = path.parent.glob("*.changing-*")
    # A writer that is killed leaves its mark, unlocked.
    mark.touch()
    assert (Entry(path).discard_if_damaged(), path.exists(), mark.exists()) == (True, survives, False)
