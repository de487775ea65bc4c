"""The init of a container that is a worker. It does for the boot and the supervisor what systemd does on a VM.

`boot/container.sh` starts it, and ends with it. It comes in the user data, so it imports only what stage 1 has.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import resource
import signal
import sys
import time

from autoscaler_node.home import Home

INIT_VARIABLE = "AUTOSCALER_INIT"
"""This holds the pid of this process."""
GRACE_VARIABLE = "AUTOSCALER_GRACE_S"
ENDS_AT_VARIABLE = "AUTOSCALER_ENDS_AT"
"""A supervisor that starts after the notice finds here when the container ends, on the monotonic clock."""
NOTICE_SIGNAL = signal.SIGUSR1
"""The supervisor gets the notice as this signal. SIGTERM only makes it restart, as on a VM."""
POWER_OFF_STATUS = 64
# An image may name another stop signal than SIGTERM.
STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGQUIT}
RESTART_S = 2
# The controller must find a failed step in the mailbox before it finds the container ended.
REPORT_S = 30
# Data loaders need more than the 1024 that some runtimes allow.
OPEN_FILES = 65536
PR_SET_CHILD_SUBREAPER = 36


def grace_s() -> float:
    return float(os.environ.get(GRACE_VARIABLE) or 30)


class Init:
    """Runs one program at a time, and reaps every process that is left to it."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._is_stopping = False

    def run(self) -> int:
        """Return the container's exit status. The kernel then kills all of its other processes."""
        home, began = self._home, time.monotonic()
        status = self._wait(self._start("stage1"))
        if self._is_stopping:
            return 0
        if status:
            kept_s = home.parameters["kept_if_failed_s"] - (time.monotonic() - began)
            self._wait(seconds=max(kept_s, REPORT_S * home.bundle.exists()))
            return 1
        # A probe's container has no supervisor.
        if home.read("booted.json"):
            os.chdir(home.bundle)
            self._keep_supervisor()
        return 0

    def _keep_supervisor(self) -> None:
        while True:
            supervisor = self._start("service")
            while (status := self._wait(supervisor)) is None:
                os.kill(supervisor, NOTICE_SIGNAL)
            if status == POWER_OFF_STATUS:
                return
            print(f"autoscaler: the supervisor has ended with status {status}, and is started again", flush=True)
            self._wait(seconds=RESTART_S / 4 if self._is_stopping else RESTART_S)

    def _start(self, program: str) -> int:
        command = [sys.executable, "-m", f"autoscaler_node.{program}", str(self._home.path)]
        # The program gets a process group of its own, so that a signal to this one does not reach it as well.
        # bash has started this process with SIGINT and SIGQUIT ignored, which tasks must not inherit.
        return os.posix_spawn(sys.executable, command, os.environ, setsigmask=(), setsigdef=STOP_SIGNALS, setpgroup=0)

    def _wait(self, child: int = 0, seconds: float = math.inf) -> int | None:
        """Return the child's exit status, or None if the time is up or the container has just been told to stop."""
        deadline = time.monotonic() + seconds
        while True:
            with contextlib.suppress(ChildProcessError):
                while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    if ended[0] == child:
                        return os.waitstatus_to_exitcode(ended[1])
            if (left := deadline - time.monotonic()) <= 0:
                return None
            got = signal.sigtimedwait({signal.SIGCHLD, *STOP_SIGNALS}, min(left, 3600))
            if got and got.si_signo in STOP_SIGNALS and not self._is_stopping:
                self._is_stopping = True
                os.environ[ENDS_AT_VARIABLE] = str(time.monotonic() + grace_s())
                return None


def main(home: Home) -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD, *STOP_SIGNALS})
    # Orphans would otherwise go to process 1, and the supervisor could not find those that a task has left.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    os.environ[INIT_VARIABLE] = str(os.getpid())
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))
    return Init(home).run()


if __name__ == "__main__":
    sys.exit(main(Home(sys.argv[1])))
