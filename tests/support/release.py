"""The last release, installed from this repository's history."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

RELEASE = "d6d8ebb60c9c4054a25fb0b2f9ae3e8bcbdf7055"
CHECKOUT = Path(__file__).parents[2]


class Release:
    def __init__(self, folder):
        self.source, self.environment = folder / "source", folder / "environment"
        self.python, self.command = self.environment / "bin/python", self.environment / "bin/autoscaler"
        self._export()
        self._install()

    def __call__(self, *arguments):
        return _output(self.command, *arguments)

    def _export(self):
        archive = self.source.with_suffix(".tar")
        advice = "This test needs the repository's history: in a shallow clone, run `git fetch --unshallow`."
        _output("git", "-C", CHECKOUT, "archive", "--output", archive, RELEASE, advice=advice)
        self.source.mkdir()
        _output("tar", "--extract", "--file", archive, "--directory", self.source)

    def _install(self):
        venv.create(self.environment, symlinks=True)
        # The release borrows this environment's libraries, so pip fetches only those whose pins have moved since.
        # Python skips the .pth files of a borrowed folder, which keeps the working tree out of the release's reach.
        libraries = Path(sysconfig.get_path("purelib"))
        (self.environment / libraries.relative_to(sys.prefix) / "borrowed.pth").write_text(str(libraries))
        options = ["--quiet", "--disable-pip-version-check", "--no-compile", "--constraint", self.source / "pins.txt"]
        _output(self.python, "-m", "pip", "install", *options, self.source)


def _output(*command, advice=""):
    done = subprocess.run([*map(str, command)], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr + advice
    return done.stdout
