"""What the lab needs of the machine that runs it."""

import os
import platform
import shutil

from tests.system.harness import host

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
PACKAGE_OF_TOOL = {"ip": "iproute2", "nft": "nftables", "mount": "mount", "nsenter": "util-linux"}


def find(tool):
    return shutil.which(tool, path=PATH)


def obstacle():
    """Why no lab can run here, or None."""
    if platform.system() != "Linux" or not find("apt-get"):
        return "the network lab needs Debian or Ubuntu"
    if os.geteuid() != 0:
        return "the network lab needs root"
    return None


def install_missing():
    if missing := [package for tool, package in PACKAGE_OF_TOOL.items() if not find(tool)]:
        host.install(*missing)
