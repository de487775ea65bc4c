"""A virtual environment that is built in cached layers, one for each `pip install`, as Docker builds an image.

A layer is a whole environment, hard-linked to the one before it. No task runs in a layer: `attach` gives the task an
overlay or a copy of the last one.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from autoscaler_node.environments import bytecode
from autoscaler_node.environments.cache import SHARED_MARK, Entry, digest
from autoscaler_node.environments.interpreter import Interpreter

LAYER = "layer-"
BYTECODE = "bytecode"
LONGEST_SCRIPT = 1_000_000
DAY_S = 24 * 3600


class LayeredEnvironment:
    """Follows one task's installations through the cache, and builds the layers that are missing."""

    def __init__(self, cache: Path, basis: object, create: Callable[[Path], None], *, inherits: bool) -> None:
        """Begin with the empty environment that `create` makes. `basis` identifies its Python and the system."""
        self._cache = cache
        self._bytecode = Entry(cache / BYTECODE).hold()
        self._key = digest(basis, inherits, Path(bytecode.__file__).read_text(encoding="utf-8"))
        self._layer = Entry(cache / f"{LAYER}{self._key}").hold()
        self._layer.build_once(lambda draft: self._create(draft / "venv", create), "an empty environment")
        if (cache.parent / SHARED_MARK).exists():
            # A VM's cache ends with the VM. On a volume, a loose requirement would otherwise keep its version for good.
            self.distinguish(time.time() // DAY_S)
        if inherits:
            # A container's setup script may have changed the packages that the environment inherits.
            self.distinguish(Interpreter(self.python).inherited())

    @property
    def python(self) -> Path:
        return self._venv / "bin/python"

    @property
    def _venv(self) -> Path:
        return self._layer.path / "venv"

    def distinguish(self, fact: object) -> None:
        """Share the following layers only with tasks for which `fact` is the same."""
        self._key = digest(self._key, fact)

    def add(self, recipe: object, install: Callable[[Callable[[], Path]], None]) -> bool:
        """Move on to the layer for `recipe`, and return whether it had to be built.

        `install` gets a function that resets the draft to the present layer, and returns the draft's Python.
        """
        key = digest(self._key, recipe)
        layer = Entry(self._cache / f"{LAYER}{key}").hold()

        def build(draft: Path) -> None:
            venv = draft / "venv"

            def reset() -> Path:
                shutil.rmtree(venv, ignore_errors=True)
                shutil.copytree(self._venv, venv, symlinks=True, copy_function=os.link)
                _move_scripts(venv, self._venv, venv)
                return venv / "bin/python"

            install(reset)
            _move_scripts(venv, venv, layer.path / "venv")

        built = layer.build_once(build, "these packages")
        self._key, self._layer = key, layer
        return built

    def remembered(self, question: object, ask: Callable[[], str]) -> str:
        """Return what `ask` says about the present layer, which never changes."""
        note = self._layer.path / f"answer-{digest(self._key, question)}"
        if not note.exists():
            draft = note.with_suffix(f".{os.urandom(4).hex()}")
            draft.write_text(ask(), encoding="utf-8")
            self._layer.sync()
            draft.replace(note)
        return note.read_text(encoding="utf-8")

    def precompile(self, *script_and_folders: Path) -> subprocess.Popen[bytes]:
        """Begin to compile what a script imports, or everything. A failure only leaves more for the imports to do."""
        packages = next(self._venv.glob("lib/*/site-packages"))
        command = [self.python, "-I", "-B", Path(__file__).with_name("precompile.py"), packages, *script_and_folders]
        return subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def attach(self, target: Path, mount: Callable[[Path, Path], None]) -> None:
        """Make `target` an environment that the task may change. It may already hold the task's code."""
        folders = [path for path in self._venv.iterdir() if path.is_dir() and not path.is_symlink()]
        for folder in folders:
            (target / folder.name).mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):
            mount(self._layer.path, target)
        for path in self._venv.iterdir():
            if path not in folders:
                shutil.copy2(path, target / path.name, follow_symlinks=False)
            elif not any((target / path.name).iterdir()):
                # cp is quicker than Python, and shares the data on file systems that can, such as XFS and btrfs.
                subprocess.check_call(["cp", "-RP", str(path), str(target)])
        _move_scripts(target, self._venv, target)

    def _create(self, venv: Path, create: Callable[[Path], None]) -> None:
        create(venv)
        packages = Interpreter(venv / "bin/python").packages
        shutil.copyfile(bytecode.__file__, packages / f"{bytecode.MODULE}.py")
        start = f"import {bytecode.MODULE}; {bytecode.MODULE}.share({str(self._bytecode.path)!a})\n"
        (packages / f"{bytecode.MODULE}.pth").write_text(start)
        _move_scripts(venv, venv, self._venv)


def _move_scripts(venv: Path, old: Path, new: Path) -> None:
    """Replace the environment's path in its scripts. Each is written as a new file, since layers share the old one."""
    for script in (venv / "bin").iterdir():
        if script.is_symlink() or not script.is_file() or (facts := script.stat()).st_size > LONGEST_SCRIPT:
            continue
        text = script.read_bytes()
        if bytes(old) in text and b"\0" not in text:
            script.unlink()
            script.write_bytes(text.replace(bytes(old), bytes(new)))
            script.chmod(facts.st_mode)
