"""What the harness needs of the machine that runs it."""

import os
import platform
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

# Read at import, before the suite hides the user's home and proxies: downloads need both.
USER_ENVIRONMENT = dict(os.environ)
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cloud-autoscaler" / "system-tests"

PACKAGE_OF_TOOL = {
    "mmdebstrap": "mmdebstrap",
    "systemd-nspawn": "systemd-container",
    "dpkg-scanpackages": "dpkg-dev",
    "ip": "iproute2",
    "nft": "nftables",
}


def obstacle():
    """Why no guest can boot here, or None."""
    if platform.system() != "Linux" or not shutil.which("apt-get"):
        return "booting a guest needs Debian or Ubuntu"
    if os.geteuid() != 0:
        return "booting a guest needs root"
    return None


def run(*command):
    done = subprocess.run(
        list(map(str, command)),
        env=USER_ENVIRONMENT | {"DEBIAN_FRONTEND": "noninteractive"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        umask=0o022,
    )
    if done.returncode:
        raise RuntimeError(f"{command[0]} exited with {done.returncode}:\n{(done.stdout + done.stderr)[-4000:]}")
    return done.stdout


@contextmanager
def apt():
    """Fresh package lists, for one test worker at a time, because `apt-get update` does not wait for its lock."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "apt.lock"):
        run("apt-get", "update")
        yield


def install(*packages):
    with apt():
        run("apt-get", "install", "--yes", "--no-install-recommends", "-o", "DPkg::Lock::Timeout=120", *packages)


def install_missing_tools(package_of_tool=PACKAGE_OF_TOOL):
    if missing := [package for tool, package in package_of_tool.items() if not shutil.which(tool)]:
        install(*missing)


def release():
    """The distribution and its code name, such as ("debian", "bookworm")."""
    facts = platform.freedesktop_os_release()
    return facts["ID"], facts["VERSION_CODENAME"]


def apt_sources():
    """The mirrors that this machine uses for its own release, without third parties' repositories."""
    distribution, codename = release()
    suites = (codename, f"{codename}-updates", f"{codename}-security")
    fields = "$(ORIGIN)|$(REPO_URI)|$(RELEASE)|$(COMPONENT)"
    with apt():
        targets = run("apt-get", "indextargets", "--format", fields, "Created-By: Packages").splitlines()
    sources = [
        f"deb {address} {suite} {component}"
        for origin, address, suite, component in (target.split("|") for target in sorted(set(targets)))
        if origin.lower() == distribution and suite in suites
    ]
    if not sources:
        raise RuntimeError(f"apt knows no mirror of {distribution} {codename}")
    return sources
