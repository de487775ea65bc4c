"""A lab as a test sees it."""

import json
import math
import pwd
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.environment import isolated
from tests.system.network.lab import addresses, tools
from tests.system.network.lab.faults import FAULTS
from tests.system.network.lab.namespaces import HOME

_HERE = Path(__file__).parent
_CHECKOUT = _HERE.parents[3]


class Lab:
    """Runs while its `with` block does. With `ipv6=False` the servers have no AAAA record unless a fault needs one."""

    url = f"https://{addresses.API_NAME}"
    files_url = f"https://{addresses.FILES_NAME}"
    proxy_url = f"http://{addresses.PROXY}:{addresses.PROXY_PORT}"
    resolvers = addresses.RESOLVERS

    def __init__(self, folder, faults=(), rtt_ms=0, ipv6=True):
        if unknown := set(faults) - set(FAULTS):
            raise ValueError(f"no such fault: {', '.join(sorted(unknown))}")
        self.folder = Path(folder).resolve()
        self.faults = list(faults)
        self.rtt_ms = max([rtt_ms, *(FAULTS[name].rtt_ms for name in faults)])
        self.ca_file = self.folder / "ca.pem"
        self.clearml_env = {
            "CLEARML_API_HOST": self.url,
            "CLEARML_WEB_HOST": self.url,
            "CLEARML_FILES_HOST": self.files_url,
            "CLEARML_API_ACCESS_KEY": "any",
            "CLEARML_API_SECRET_KEY": "pair",
        }
        self._ipv6 = ipv6
        self._log = self.folder / "lab.log"
        self._asking = threading.Lock()

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        unshare = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*unshare, sys.executable, "-m", __package__],
                cwd=_CHECKOUT,
                env={"PATH": tools.PATH},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
                umask=0o022,
            )
        try:
            self._pids = self._ask(
                {"folder": str(self.folder), "faults": self.faults, "rtt_ms": self.rtt_ms, "ipv6": self._ipv6}
            )
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        # Closes its standard input, and waits.
        self._process.communicate(timeout=60)

    def start(self, *command, env=None, place="vm", user=None, **options):
        """A `Popen`, whose only child is the command. In `env`, None takes a variable away."""
        if self._process.poll() is not None:
            raise RuntimeError(f"the lab has ended:\n{self._log.read_text()}")
        namespaces = f"/proc/{self._process.pid}/root/proc/{self._pids[place]}/ns"
        kinds = {"net": "net", "mount": "mnt", "pid": "pid", "uts": "uts"}
        enter = [tools.find("nsenter"), *(f"--{option}={namespaces}/{name}" for option, name in kinds.items())]
        variables = isolated({}, HOME) | {
            "PATH": f"{Path(sys.executable).parent}:{tools.PATH}",
            "LANG": "C.UTF-8",
            "REQUESTS_CA_BUNDLE": self.ca_file,
        }
        return subprocess.Popen(
            [*enter, tools.find("env"), f"--chdir={self.folder}", *_become(user), *map(str, command)],
            env={name: str(value) for name, value in (variables | (env or {})).items() if value is not None},
            **{"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            | options,
        )

    def run(self, *command, env=None, place="vm", user=None, timeout=120, input=""):
        """A `CompletedProcess` with text, whatever its exit status. Raises `TimeoutExpired`."""
        with self.start(*command, env=env, place=place, user=user, stdin=subprocess.PIPE) as process:
            try:
                output = process.communicate(input, timeout)
            except BaseException:
                _kill_command(process)
                raise
        return subprocess.CompletedProcess(command, process.returncode, *output)

    def read(self, path, place="vm"):
        return _output(self.run("cat", path, place=place))

    def write(self, path, text, place="vm"):
        """Only /etc and /run are the place's own."""
        _output(self.run("tee", path, place=place, input=text))

    def call(self, endpoint, body=None):
        """The sandbox's answer, past every fault."""
        answer = self._ask([endpoint, body])
        if "error" in answer:
            raise RuntimeError(f"{endpoint}: {answer['error']}")
        return answer["data"]

    def workload(self, env=None, place="vm", pause_s=0, limit_s=60):
        """The seconds that `workload.py` takes, without its imports and its pause: infinite if it fails or overruns."""
        # Without -P, the modules beside the script would hide others of the same name.
        command = sys.executable, "-P", _HERE / "workload.py", self.url, pause_s, limit_s
        done = self.run(*command, env=env, place=place, timeout=pause_s + limit_s + 60)
        return math.inf if done.returncode else float(done.stdout)

    def _ask(self, message):
        with self._asking:
            with suppress(BrokenPipeError):
                print(json.dumps(message), file=self._process.stdin, flush=True)
            if not (line := self._process.stdout.readline()):
                raise RuntimeError(f"the lab has ended:\n{self._log.read_text()}")
        return json.loads(line)


def _become(user):
    """The user keeps one capability, to read any file: the interpreter may lie in root's home."""
    if user is None:
        return []
    account = pwd.getpwnam(user)
    ids = f"--reuid={account.pw_uid}", f"--regid={account.pw_gid}", "--clear-groups"
    return [tools.find("setpriv"), *ids, "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]


def _kill_command(process):
    """Not nsenter itself, which has to collect its child before the PID namespace can end."""
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()


def _output(done):
    if done.returncode:
        raise OSError(done.stderr.strip())
    return done.stdout
