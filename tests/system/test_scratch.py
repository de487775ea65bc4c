"""`scratch`, with the real kernel, blkid, mkfs and mount on loop devices. systemctl and mdadm are stand-ins."""

import functools
import os
import random
import shutil
import stat
import sys
from pathlib import Path

import pytest

from tests.system import loop_disks
from tests.system.harness import host
from tests.system.loop_disks import DISK_MB, MB, Vm

pytestmark = pytest.mark.system

SIZE = DISK_MB * MB
CACHES = ["root/.clearml", "root/.cache", "home/slot-0", "home/slot-1", "home/cache"]
DOCKER = ["var/lib/docker", "var/lib/containerd"]
EVERYTHING = ["autoscaler-scratch", *CACHES, *DOCKER]
UNITS = "docker.service containerd.service docker.socket"
NOTHING_BLANK = (
    "scratch: everything stays on the boot disk: no local disk is blank. "
    "If the image mounts one, set scratch to its folder, such as /mnt"
)
WATCHED = """
from pathlib import Path
from autoscaler_node.host import disk
print(*disk.folders_in_use(Path("home"), docker=False))
"""
# It leaves a member's superblock on each disk. The array is another loop device.
MDADM = """#!{python}
import os, struct, sys, uuid
if sys.argv[1] == "--create":
    for member in sys.argv[-2:]:
        with open(member, "r+b") as disk:
            disk.seek(4096)
            disk.write(struct.pack("<IIII", 0xA92B4EFC, 1, 0, 0) + uuid.UUID(sys.argv[-3][7:]).bytes)
            disk.seek(4096 + 144)
            disk.write(struct.pack("<Q", 8))
os.symlink("../md127", sys.argv[2])
open(os.path.dirname(sys.argv[2]) + "/../../sys/block/nvme1n1/holders/md127", "w").close()
"""


@pytest.fixture
def vm(tmp_path):
    obstacle = host.obstacle() or (None if Path("/dev/loop-control").exists() else "this kernel has no loop devices")
    if obstacle:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(obstacle)
    host.install_missing_tools(loop_disks.PACKAGE_OF_TOOL)
    with Vm(tmp_path) as vm:
        yield vm.start()


@functools.cache
def noise(size):
    return random.Random(size).randbytes(size)


def run_docker(vm):
    for unit in UNITS.split():
        vm.put(f"active/{unit}", "")


def left(disk, reason):
    return f"scratch: /dev/{disk} {reason}, and is left as it is"


def test_blank_disks_become_one_and_the_one_with_data_is_untouched(vm, tmp_path):
    if "btrfs" not in vm.read("proc/filesystems"):
        pytest.skip("this kernel has not loaded btrfs")
    (tmp_path / "files").mkdir()
    (tmp_path / "files/results.csv").write_text("the only copy")
    vm.attach("nvme0n1", model="Amazon Elastic Block Store")
    vm.attach("nvme1n1", mb=256)
    vm.attach("nvme2n1", prepare=["mkfs.ext4", "-q", "-d", tmp_path / "files"])
    vm.attach("nvme3n1", mb=256)
    vm.attach("nvme4n1", mb=256)
    before = vm.digests("nvme0n1", "nvme2n1")

    assert "/autoscaler-scratch is on /dev/nvme1n1 /dev/nvme3n1 /dev/nvme4n1\n" in vm.boot()
    assert vm.mounts() == dict.fromkeys(EVERYTHING, "btrfs")
    assert shutil.disk_usage(vm.seen / "home/slot-1").total == 3 * 256 * MB
    assert "Data, RAID0" in vm.run("btrfs", "filesystem", "df", "autoscaler-scratch")
    assert "home/slot-0" in vm.run(sys.executable, "-c", WATCHED).split()
    (store,) = (vm.seen / "autoscaler-scratch").iterdir()
    assert stat.S_IMODE(store.stat().st_mode) == 0o700
    assert vm.read("systemctl.log") == "enable autoscaler-scratch.service\n"

    vm.put("root/.clearml/cache/dataset", "fetched")
    for again in vm.boot, vm.reboot:
        again()
        assert vm.mounts() == dict.fromkeys(EVERYTHING, "btrfs")
        assert vm.read("root/.clearml/cache/dataset") == "fetched"
        assert vm.warnings() == [left("nvme2n1", "holds data (ext4)")]
    assert len(vm.read("formats").splitlines()) == 1
    assert vm.digests(*before) == before


def test_no_disk_with_any_sign_of_data_is_touched(vm):
    table = {446: bytes.fromhex("00000000 83000000 00080000 00080000"), 510: b"\x55\xaa"}
    disks = {
        "sda": ("has a partition table (dos)", {"data": table}),
        "sdb": ("holds data (swap)", {"prepare": ["mkswap"]}),
        "sdc": ("holds data (crypto_LUKS)", {"data": {0: b"LUKS\xba\xbe\0\1"}}),
        "sdd": ("holds data of an unknown kind", {"data": {SIZE - 1: b"x"}}),
        "sde": ("holds data of an unknown kind", {"data": {3 * MB: noise(MB)}}),
        "sdf": ("holds data of an unknown kind", {"data": {0: noise(SIZE), 4096: b"a header " * 50}}),
        "sdg": ("holds data of an unknown kind", {"data": {0: noise(SIZE)}, "model": "Microsoft NVMe Direct Disk"}),
        "sdh": ("has been written to since the VM started", {"data": {0: noise(SIZE)}}),
        "sdi": ("has been written to since the VM started", {"mb": 32}),
        "sdj": ("is part of a RAID, LVM or encrypted volume", {}),
        "sdk": ("has partitions", {}),
        "sdl": ("is mounted or in use", {}),
    }
    for name, (_, content) in disks.items():
        vm.attach(name, **content)
    vm.write_to("sdh", 0, noise(MB))
    vm.write_to("sdi", 6 * MB + 20_000, b"between two samples")
    vm.put("sys/block/sdj/holders/dm-0", "")
    vm.put("sys/block/sdk/sdk1/partition", "1")
    before = vm.digests()
    with os.fdopen(os.open(vm.loops["sdl"], os.O_RDONLY | os.O_EXCL)):
        log = vm.boot()
    assert vm.warnings() == [*(left(name, reason) for name, (reason, _) in disks.items()), NOTHING_BLANK]
    assert log.splitlines() == [f"autoscaler: warning: {text}" for text in vm.warnings()]
    assert (vm.digests(), vm.mounts(), vm.read("formats")) == (before, {}, "")


def test_a_disk_that_cannot_be_examined_is_left(vm):
    vm.attach("nvme1n1")
    vm.put("bin/blkid", "#!/bin/sh\nexit 8\n")
    vm.boot()
    assert vm.warnings() == [left("nvme1n1", "cannot be examined (blkid exited with status 8)"), NOTHING_BLANK]


def test_an_encrypted_disk_that_was_never_written_may_read_as_noise(vm):
    vm.attach("nvme1n1", data={0: noise(SIZE)})
    vm.put("opt/dlami/nvme/on-the-boot-disk", "")
    vm.boot()
    assert (vm.mounts(), vm.warnings()) == (dict.fromkeys(EVERYTHING, "ext4"), [])


def test_no_local_disk_is_a_warning(vm):
    vm.attach("nvme0n1", model="nvme_card-pd")
    assert "warning: scratch: everything stays on the boot disk: this machine has no local disk" in vm.boot()
    assert vm.read("formats") == ""


def test_what_the_image_holds_comes_along_while_docker_is_stopped(vm):
    vm.attach("nvme1n1")
    vm.put("root/.cache/model", "weights")
    vm.put("etc/docker/daemon.json", '{"data-root": "/data/docker"}')
    vm.put("etc/containerd/config.toml", "root = '/data/containerd'\n[plugin]\nroot = '/other'\n")
    vm.put("data/containerd/blob", "manifest")
    vm.put("data/docker/layer/file", "baked")
    layer = vm.seen / "data/docker/layer"
    os.setxattr(layer, "trusted.overlay.opaque", b"y")
    os.mknod(layer / "whiteout", stat.S_IFCHR, 0)
    run_docker(vm)
    vm.boot()
    assert list(vm.mounts())[-2:] == ["data/docker", "data/containerd"]
    assert vm.read("root/.cache/model") == "weights"
    assert (vm.read("data/docker/layer/file"), vm.read("data/containerd/blob")) == ("baked", "manifest")
    assert os.getxattr(layer, "trusted.overlay.opaque") == b"y"
    assert (layer / "whiteout").is_char_device()
    vm.boot()
    assert [line for line in vm.read("systemctl.log").splitlines() if UNITS in line] == [
        f"stop {UNITS}",
        f"start {UNITS}",
    ]


@pytest.mark.parametrize(
    ("cause", "reason"),
    [
        ("truncate -s 6G var/lib/containerd/blob", "the image has over 5 GB there"),
        ("head -c 10M /dev/urandom >var/lib/containerd/blob", "cp exited with status 1"),
        ("mount -t tmpfs none var/lib/containerd", "something else is mounted at /var/lib/containerd"),
        ("touch picky", "Docker would not start on the local disks"),
    ],
    ids=["too much", "no room", "mounted", "refused"],
)
def test_images_that_cannot_come_along_stay_in_use_where_they_are(vm, cause, reason):
    vm.attach("nvme1n1")
    vm.put("var/lib/docker/layer", "baked")
    vm.run("bash", "-c", f"mkdir var/lib/containerd && {cause}")
    run_docker(vm)
    vm.boot()
    (warning,) = vm.warnings()
    assert warning.startswith(f"scratch: Docker's storage stays where it is: {reason}")
    assert [point for point, kind in vm.mounts().items() if kind == "ext4"] == ["autoscaler-scratch", *CACHES]
    assert vm.read("var/lib/docker/layer") == "baked"
    assert vm.read("systemctl.log").endswith(f"start {UNITS}\n")
    if cause == "touch picky":
        assert reason in vm.reboot()


def test_an_image_that_formats_the_disks_goes_first_and_its_folder_is_used_only_if_named(vm):
    vm.attach("nvme1n1")
    vm.put("job", "mkfs.ext4 -q dev/nvme1n1 && mkdir -p opt/nvme && mount dev/nvme1n1 opt/nvme")
    vm.boot()
    assert vm.warnings() == [left("nvme1n1", "is mounted or in use"), NOTHING_BLANK]
    assert [path.name for path in (vm.seen / "opt/nvme").iterdir()] == ["lost+found"]

    vm.configure("/opt")
    assert "the image has mounted no disk at /opt" in vm.boot()
    vm.configure("/opt/nvme")
    vm.boot()
    assert (list(vm.mounts()), vm.warnings()) == (["opt/nvme", *CACHES, *DOCKER], [])
    assert len(vm.read("formats").splitlines()) == 1


def test_the_disks_that_a_deep_learning_ami_mounts_are_used_as_they_are(vm):
    vm.attach("nvme1n1")
    vm.put("job", "mkfs.ext4 -q dev/nvme1n1 && mkdir -p opt/dlami/nvme && mount dev/nvme1n1 opt/dlami/nvme")
    vm.boot()
    assert (list(vm.mounts()), vm.warnings()) == (["opt/dlami/nvme", *CACHES, *DOCKER], [])
    assert len(vm.read("formats").splitlines()) == 1


def test_nothing_is_formatted_after_a_reboot_nor_on_a_vm_made_from_this_ones_image(vm):
    vm.boot()
    vm.home.write("report.json", {"fingerprint": {"warnings": []}})
    vm.attach("nvme1n1")
    assert "none is formatted after a reboot" in vm.reboot()
    assert vm.home.read("report.json")["fingerprint"]["warnings"] == vm.warnings()
    vm.call_itself("vm-2")
    assert vm.reboot() == ""
    assert vm.read("formats") == ""


def test_a_started_vm_formats_the_disks_that_have_come_back_empty(vm):
    vm.boot()
    vm.home.write("journal.json", {"boot_id": "first", "drained": True, "kept": True})
    vm.attach("nvme1n1")
    vm.reboot()
    assert (vm.mounts(), vm.warnings()) == (dict.fromkeys(EVERYTHING, "ext4"), [])


def test_without_btrfs_the_disks_are_striped_by_mdadm(vm):
    vm.put("proc/filesystems", "ext4\n")
    for name in ("nvme1n1", "nvme2n1", "md127"):
        vm.attach(name)
    vm.put("mdadm", MDADM.format(python=sys.executable))
    vm.guard("mdadm", vm.root / "mdadm")
    assert "+ mdadm --create /dev/md/autoscaler --run --level=0 --raid-devices=2 " in vm.boot()
    assert (vm.mounts(), vm.warnings()) == (dict.fromkeys(EVERYTHING, "ext4"), [])
    vm.put("root/.cache/wheel", "kept")
    for gone in ("dev/md/autoscaler", "sys/block/nvme1n1/holders/md127"):
        (vm.seen / gone).unlink()
    assert "+ mdadm --assemble /dev/md/autoscaler /dev/nvme1n1 /dev/nvme2n1" in vm.reboot()
    assert vm.read("root/.cache/wheel") == "kept"
