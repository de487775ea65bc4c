"""Keeps a container's cache on a volume that outlasts it, and that containers on other nodes may use at the same time.

Each image has a folder of its own there, which is laid out as a VM's cache. The locks in `environments.cache` work
across nodes, and the kernel releases them when a container is killed.
"""

from __future__ import annotations

import fcntl
import logging
import os
import platform
import re
import shutil
import tempfile
import time
from pathlib import Path

from autoscaler_node.environments.cache import SHARED_MARK, Entry, digest, own_folder
from autoscaler_node.home import Home
from autoscaler_node.host import Host, disk, gpu_slots, mounts
from autoscaler_node.host.image_id import image_id
from autoscaler_node.packages import eviction
from autoscaler_node.packages.layout import SHARED_CACHE, Layout
from autoscaler_node.settings import Settings

VARIABLE = "AUTOSCALER_CACHE"
ROOT, MOUNTS = Path("/"), Path("/proc/mounts")
LISTING_S = 60
TRIM_EVERY_S = 30
LEAST_FREE_GB, MOST_FREE_SHARE = 10, 1 / 4
# With these options, NFS and Lustre grant a lock without asking the other nodes.
_LOCAL_LOCKS = re.compile(r"\b(nolock|local_lock=(all|flock)|localflock|nobrl)\b")
log = logging.getLogger("supervisor")


def is_offered(home: Home) -> bool:
    return Host(home).is_container and bool(os.environ.get(VARIABLE)) and Layout(home).caching


def open_for_image(home: Home) -> None:
    """Choose this image's folder on the volume. If the volume is unfit, the container keeps a cache of its own."""
    volume = Path(os.environ[VARIABLE])
    try:
        _check(volume)
        image = image_id(ROOT, {*mounts.points(), home.path, volume}, LISTING_S)
        # Environments hold their own path, and a package that is built from source may suit only one kind of GPU.
        gpu = home.read(gpu_slots.RECORD, {}).get("model")
        folder = volume / f"image-{digest(image, str(volume), os.getuid(), platform.machine(), gpu)}"
        # A cache of downloads records their addresses, which may hold a token.
        folder.mkdir(0o700, exist_ok=True)
        own_folder(folder)
        (folder / SHARED_MARK).touch()
    except OSError as error:
        print(f"autoscaler: the cache volume is not used, so each pod builds its own environments: {error}", flush=True)
        return
    _note_room(home, folder)


def keep_trimmed(home: Home) -> None:
    while home.read(SHARED_CACHE):
        try:
            trim(home)
        except OSError as error:
            log.warning("the cache volume cannot be trimmed: %s", error)
        time.sleep(TRIM_EVERY_S)


def trim(home: Home) -> None:
    """Evict unused entries, of any image, until the volume has room."""
    folder = Path(home.read(SHARED_CACHE)["folder"])
    if _room(home, folder) < 1:
        entries = [one for image in folder.parent.glob("image-*") for one in _own_entries(image)]
        eviction.evict(home, eviction.in_order(entries), lambda: _room(home, folder) >= 1)
    _note_room(home, folder)


def _own_entries(image: Path) -> list[Entry]:
    return [entry for entry in Entry.all_in(image) if entry.path.parent.name == f"user-{os.getuid()}"]


def _room(home: Home, folder: Path) -> float:
    """Return the volume's free space as a share of what it should have."""
    usage = shutil.disk_usage(folder)
    wanted = min(max(Settings.load(home).min_free_disk_gb, LEAST_FREE_GB) * disk.GB, usage.total * MOST_FREE_SHARE)
    return usage.free / max(wanted, 1)


def _note_room(home: Home, folder: Path) -> None:
    # A full volume would fail the task's installation.
    state = {"folder": str(folder), "has_room": _room(home, folder) >= 1 / 2}
    if state != home.read(SHARED_CACHE):
        home.write(SHARED_CACHE, state)
        if not state["has_room"]:
            print("autoscaler: the cache volume is nearly full, so it is not used until it has room", flush=True)


def _check(volume: Path) -> None:
    """Raise OSError unless the volume has what the cache needs. A bucket that is mounted as a folder does not."""
    for row in map(str.split, MOUNTS.read_text(errors="replace").splitlines()):
        if row[1] == str(volume) and (option := _LOCAL_LOCKS.search(row[3])):
            raise OSError(f"it is mounted with {option[0]}, so its locks do not reach other nodes")
    with tempfile.TemporaryDirectory(dir=volume, prefix="check-") as folder, Path(folder, "file").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        os.link(file.name, f"{folder}/link")
        Path(folder, "symlink").symlink_to("file")
