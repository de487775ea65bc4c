"""A VM's disks, as loop devices under a root of their own in a private mount namespace.

The code under test formats disks, so three things keep this machine's own from it. Its root has only the loop devices
made here. The namespace's real /dev and /sys/block are covered. And each tool that formats is behind a guard.
"""

import hashlib
import json
import os
import shutil
import stat
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.node.homes import make_home
from tests.system.harness import host

MB = 2**20
DISK_MB = 8
INSTANCE_STORE = "Amazon EC2 NVMe Instance Storage"
PACKAGE_OF_TOOL = {"mkfs.btrfs": "btrfs-progs", "mkfs.ext4": "e2fsprogs"}
IDENTITY = {"pool": "p", "cloud": "c", "launch": "l", "vm": "vm-1", "worker": "f:p:vm-1"}

COVER = """
mount -t tmpfs -o mode=755 root "$0"
mount -t tmpfs none /sys/block
mount -t tmpfs -o mode=755 none /dev
mknod -m 666 /dev/null c 1 3; mknod /dev/urandom c 1 9; mknod /dev/btrfs-control c 10 234
echo covered
read -r _
"""
GUARD = """#!/bin/bash
for word; do
    if [[ -b $word ]] && ! grep -qx "$(stat -Lc %t:%T "$word")" {root}/own-loops; then
        echo "$word" >>{root}/refused
        exit 99
    fi
done
echo "${{0##*/}} $*" >>{root}/formats
exec {tool} "$@"
"""
SYSTEMCTL = """#!/bin/bash
cd {root}
case $1 in
show) [[ -e active/${{@: -1}} ]] && echo active ;;
list-jobs) if [[ -e job ]]; then echo "7 dlami-nvme.service start running"; bash job; rm job; fi ;;
stop) echo "$*" >>systemctl.log; cd active; rm "${{@:2}}" ;;
start) [[ -e picky ]] && mountpoint -q var/lib/docker && exit 1
    echo "$*" >>systemctl.log; cd active; touch "${{@:2}}" ;;
enable) echo "$*" >>systemctl.log ;;
esac
"""
RUN = """
import os, sys
from pathlib import Path
from autoscaler_node.scratch import disks as scratch_disks
from autoscaler_node.scratch import setup as scratch
from autoscaler_node.home import Home
from autoscaler_node.host.shell import Shell

root = Path(sys.argv[1])
assert not os.listdir("/sys/block") and not any(path.is_block_device() for path in Path("/dev").iterdir())
own = (root / "own-loops").read_text().split()
for disk in scratch_disks.find(root):
    number = disk.device.stat().st_rdev
    assert f"{os.major(number):x}:{os.minor(number):x}" in own
getattr(scratch.Scratch(Home(root / "home"), Shell(os.environ), root), sys.argv[2])()
"""


class Vm(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.root = folder, folder / "root"
        self.loops = {}

    def start(self):
        self.root.mkdir()
        command = ["unshare", "--mount", "--propagation=private", "bash", "-ec", COVER, self.root]
        # Loop devices are detached after the namespace, and its mounts, have gone.
        self._attached = self.enter_context(ExitStack())
        self._holder = self.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert self._holder.stdout.readline() == b"covered\n"
        self.seen = Path(f"/proc/{self._holder.pid}/root{self.root}")
        """The root, from outside the namespace."""
        for name in ("dev/md", "sys/block", "root", "active"):
            (self.seen / name).mkdir(parents=True)
        for name in ("own-loops", "formats", "systemctl.log"):
            self.put(name, "")
        self.put("proc/filesystems", Path("/proc/filesystems").read_text())
        self.put("proc/sys/kernel/random/boot_id", "first")
        for tool in PACKAGE_OF_TOOL:
            self.guard(tool, shutil.which(tool))
        self.guard("mdadm", "false")
        self.put("bin/systemctl", SYSTEMCTL.format(root=self.root))
        for tool in ("docker", "modprobe", "udevadm", "apt-get", "dnf"):
            self.put(f"bin/{tool}", "#!/bin/sh\nexit 1\n")
        self.home = make_home(self.seen / "home", image="python:3", slots=2, local=False)
        self.home.write("identity.json", IDENTITY)
        self.configure(True)
        self.call_itself("vm-1")
        return self

    def configure(self, scratch):
        self.home.write("bundle/settings.json", self.home.read("bundle/settings.json") | {"scratch": scratch})

    def call_itself(self, name):
        cloud = {"fleet": "f", "pool": "p", "cloud": "c", "launch": "l", "vm_id_script": f"echo {name}"}
        self.home.write("parameters.json", self.home.parameters | cloud)

    def guard(self, name, tool):
        self.put(f"bin/{name}", GUARD.format(root=self.root, tool=tool))

    def put(self, name, text):
        path = self.seen / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)

    def read(self, name):
        return (self.seen / name).read_text()

    def attach(self, name, *, model=INSTANCE_STORE, mb=DISK_MB, data=None, prepare=None):
        """`data` is bytes by offset, and `prepare` a command that is given the file before it becomes a disk."""
        file = self.folder / name
        with file.open("wb") as disk:
            disk.truncate(mb * MB)
            for offset, content in (data or {}).items():
                disk.seek(offset)
                disk.write(content)
        if prepare:
            host.run(*prepare, file)
        loop = self.loops[name] = Path(host.run("losetup", "--find", "--show", file).strip())
        self._attached.callback(host.run, "losetup", "--detach", loop)
        assert Path(f"/sys/block/{loop.name}/loop/backing_file").read_text().strip() == str(file.resolve())
        number = loop.stat().st_rdev
        os.mknod(self.seen / "dev" / name, stat.S_IFBLK | 0o600, number)
        self.put("own-loops", self.read("own-loops") + f"{os.major(number):x}:{os.minor(number):x}\n")
        self.put(f"sys/block/{name}/dev", f"{os.major(number)}:{os.minor(number)}\n")
        self.put(f"sys/block/{name}/device/model", f"{model:40}\n")
        (self.seen / f"sys/block/{name}/holders").mkdir()
        self.put(f"sys/block/{name}/stat", "9 0 72 1" + " 0" * 13)

    def write_to(self, name, offset, content):
        """Through the device. A loop device's counts go on from its last user, so only their rise is passed on."""
        counts = Path(f"/sys/block/{self.loops[name].name}/stat")
        before = counts.read_text().split()
        with self.loops[name].open("r+b", buffering=0) as disk:
            os.pwrite(disk.fileno(), content, offset)
            os.fsync(disk.fileno())
        rise = (int(now) - int(was) for was, now in zip(before, counts.read_text().split(), strict=True))
        self.put(f"sys/block/{name}/stat", " ".join(map(str, rise)))

    def digests(self, *names):
        return {name: hashlib.sha256(self.loops[name].read_bytes()).hexdigest() for name in names or self.loops}

    def run(self, *command):
        env = {"PATH": f"{self.root}/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": f"{self.root}/root"}
        enter = ["nsenter", f"--target={self._holder.pid}", "--mount", "env", f"--chdir={self.root}"]
        done = subprocess.run([*enter, *map(str, command)], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def boot(self, how="set_up"):
        """Returns the log, with paths as the VM would have them."""
        log = self.run(sys.executable, "-c", RUN, self.root, how)
        assert not (self.seen / "refused").exists()
        return log.replace(str(self.root), "")

    def reboot(self):
        for point in reversed(self.mounts()):
            self.run("umount", point)
        self.run("bash", "-c", "rm -f active/*")
        self.put("proc/sys/kernel/random/boot_id", "second")
        return self.boot("after_reboot")

    def mounts(self):
        """The kind of file system at each place under the root, in the order of mounting."""
        lines = Path(f"/proc/{self._holder.pid}/mounts").read_text().splitlines()
        found = [(point, kind) for _, point, kind, *_ in map(str.split, lines) if point.startswith(f"{self.root}/")]
        assert len(dict(found)) == len(found), "mounted twice"
        return {str(Path(point).relative_to(self.root)): kind for point, kind in found}

    def warnings(self):
        return [text.replace(str(self.root), "") for text in json.loads(self.read("home/scratch.json"))["warnings"]]
