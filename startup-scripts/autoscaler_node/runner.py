"""The processes of a task: started, watched and ended, also by a supervisor that did not start them."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
from pathlib import Path

from autoscaler_node import packages, processes
from autoscaler_node.agent import Agent
from autoscaler_node.api import Api
from autoscaler_node.docker_mode import launch
from autoscaler_node.docker_mode.running import Containers
from autoscaler_node.execution import execution
from autoscaler_node.home import Home
from autoscaler_node.journal import Claim
from autoscaler_node.masking import Masker
from autoscaler_node.post_mortem import PostMortem

LAST_LINES = 30
TAIL_BYTES = 64 * 1024
LONGEST_TEXT = 4000


class AgentRunner:
    def __init__(self, home: Home, api: Api) -> None:
        self._home = home
        self._api = api
        self._agent = Agent(home)
        self._under_systemd = not home.parameters["local"]
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._exit_statuses: dict[str, int] = {}
        self._containers = Containers(self._agent) if self._agent.settings["docker_image"] else None

    def start(self, claim: Claim) -> None:
        packages.before_task(self._home, self._api, claim)
        command, env = execution(self._home, claim, self._api.token)
        if self._under_systemd:
            # A cgroup of its own outlives a restart of the supervisor, and no process can slip out of it.
            # Delegation keeps systemd from stopping all of it when one process runs out of memory.
            # By the ordering, a shutdown stops it only after the supervisor has let the task checkpoint.
            properties = ("Delegate=yes", "TasksMax=infinity", "Before=autoscaler-supervisor.service")
            scope = ["--scope", "--quiet", "--collect", *(f"--property={setting}" for setting in properties)]
            # The user's PATH is meant for tasks, and may not lead to it.
            command = [shutil.which("systemd-run") or "systemd-run", *scope, f"--unit={_scope(claim)}", *command]
        with self._file(claim, "lock").open("w") as lock, self._file(claim, "log").open("wb") as log:
            # The agent inherits the lock and holds it for as long as it lives. Unlike a pid, that is never reused.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._children[claim.run] = subprocess.Popen(
                command,
                env=env,
                cwd=self._home.path,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
        claim.pid = self._children[claim.run].pid

    def is_running(self, claim: Claim) -> bool:
        return self._agent_runs(claim) or bool(self._containers and self._containers.outlives_removal(claim))

    def freeze_agent(self, claim: Claim) -> bool:
        """Not while it has no child: it is then starting, or about to report that the task ended by itself."""
        agents, scripts = self._family(claim)
        if len(agents) + len(scripts) < 2:
            return False
        processes.send(agents, signal.SIGSTOP)
        return True

    def script_runs(self, claim: Claim) -> bool:
        return bool(self._family(claim)[1])

    def terminate_script(self, claim: Claim) -> None:
        # Its main process alone: a checkpoint needs the data loaders and the SDK's uploader alive.
        for pid in self._family(claim)[1]:
            processes.send([pid], signal.SIGKILL if processes.is_deaf_init(pid) else signal.SIGTERM)

    def end(self, claim: Claim) -> None:
        """Kill whatever is left of the task. Safe to repeat. Raises for as long as its container lives on."""
        child = self._children.pop(claim.run, None)
        if child:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            self._exit_statuses[claim.run] = child.wait()
        if self._under_systemd:
            processes.output("systemctl", "kill", "--signal=KILL", _scope(claim))
        else:
            processes.send(processes.of_run(claim.run), signal.SIGKILL)
        if self._containers:
            self._containers.remove(claim)
            launch.clear(self._agent, claim.slots[0])

    def post_mortem(self, claim: Claim) -> PostMortem:
        """After `end`, and before the slot's next task."""
        return PostMortem(self._exit_statuses.pop(claim.run, None), self._last_lines(claim))

    def conclude(self, claim: Claim) -> dict[str, dict[str, str]]:
        """Once the task has its final status: what it asked for and got of each watched package."""
        return packages.after_task(self._home, self._api, claim)

    def _last_lines(self, claim: Claim) -> str:
        try:
            with self._file(claim, "log").open("rb") as log:
                start = log.seek(max(0, log.seek(0, os.SEEK_END) - TAIL_BYTES))
                # Whole lines only: half of a secret would not be recognised.
                lines = log.read().decode(errors="replace").splitlines()[bool(start) :]
        except OSError:
            return ""
        return Masker(self._home.parameters)("\n".join(lines[-LAST_LINES:]))[-LONGEST_TEXT:].strip()

    def _agent_runs(self, claim: Claim) -> bool:
        if claim.run in self._children:
            return self._children[claim.run].poll() is None
        with self._file(claim, "lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def _family(self, claim: Claim) -> tuple[list[int], list[int]]:
        """The task's agents, and its script. Until a container runs, the `docker` command counts as the script."""
        agents, scripts = processes.family(claim.pid)
        if first := self._containers and self._containers.first_process(claim):
            launchers, scripts = processes.container_family(first)
            agents += launchers
        return agents, scripts

    def _file(self, claim: Claim, kind: str) -> Path:
        return self._home.path / f"slot-{claim.slots[0]}.{kind}"


def _scope(claim: Claim) -> str:
    return f"autoscaler-task-{claim.run}.scope"
