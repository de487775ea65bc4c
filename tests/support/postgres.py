"""A PostgreSQL server of the tests' own, on loopback."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import psycopg
import pytest

from autoscaler.config.models.service import PostgresUrl
from tests.support.commands import wait_for
from tests.system.harness import host

PASSWORD = "planted@pass/word"


class Cluster:
    def __init__(self, programs, folder):
        self._programs, self._folder = programs, folder
        self._numbers = itertools.count()
        # PostgreSQL refuses to run as root.
        self._owner = {"user": "nobody", "group": "nogroup", "extra_groups": []} if os.geteuid() == 0 else {}
        if self._owner:
            shutil.chown(folder, "nobody")
        (folder / "password").write_text(PASSWORD)
        (folder / "password").chmod(0o644)
        options = ["-Ddata", "-Uscaler", "--pwfile=password", "-Ascram-sha-256", "-EUTF8", "--no-locale", "--no-sync"]
        subprocess.run([programs / "initdb", *options], cwd=folder, check=True, capture_output=True, **self._owner)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    def start(self):
        options = ["-D", "data", "-F", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        with (self._folder / "log").open("a") as log:
            command = [self._programs / "postgres", *options]
            self._server = subprocess.Popen(command, cwd=self._folder, stderr=log, **self._owner)
        wait_for(self._answers)

    def stop(self):
        self._server.send_signal(signal.SIGINT)
        self._server.wait()

    def url(self, database):
        return PostgresUrl(f"postgresql://scaler:{quote(PASSWORD, safe='')}@127.0.0.1:{self.port}/{database}")

    def new_database(self, options=""):
        name = f"fleet{next(self._numbers)}"
        self.run(self.url("postgres"), f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def run(self, url, statement):
        with psycopg.connect(url.url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def end_sessions(self, url):
        others = "datname = current_database() AND pid <> pg_backend_pid()"
        self.run(url, f"SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE {others}")

    def _answers(self):
        assert self._server.poll() is None, (self._folder / "log").read_text()
        with suppress(psycopg.OperationalError):
            return self.run(self.url("postgres"), "SELECT 1")
        return None


@contextmanager
def own_cluster():
    programs = _programs()
    # Not under pytest's folder, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="autoscaler-postgres-", dir="/tmp") as folder:
        cluster = Cluster(programs, Path(folder))
        cluster.start()
        try:
            yield cluster
        finally:
            cluster.stop()


def _programs():
    def installed():
        return max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)

    if not installed():
        if host.obstacle():
            pytest.skip("it needs Debian's postgresql, or root to install it")
        host.install("postgresql")
    return installed().parent
