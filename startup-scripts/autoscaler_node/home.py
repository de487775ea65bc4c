"""The VM's home folder, which holds everything that the VM knows about itself."""

from __future__ import annotations

import json
import os
import subprocess
from pathlib import Path
from typing import Any

SECRETS = "secrets.json"


class Home:
    """Reads and writes the JSON files in the home folder. `parameters` holds the values from the user data."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).absolute()
        self.bundle = self.path / "bundle"
        # Secrets read from a store have their own file, because the user data rewrites parameters.json on every run.
        self.parameters: dict[str, Any] = self.read("parameters.json", {}) | self.read(SECRETS, {})

    def read(self, name: str, default: Any = None) -> Any:
        try:
            return json.loads((self.path / name).read_bytes())
        except FileNotFoundError:
            return default

    def write(self, name: str, value: Any) -> None:
        """Replace a file atomically. Once this returns, the new content survives a power cut."""
        draft = self.path / (name + ".new")
        draft.touch(0o600)
        with draft.open("w") as file:
            json.dump(value, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path / name)
        folder = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def ask_identity(self) -> dict[str, str]:
        """Ask the cloud who this VM is. Files cannot tell, because a disk image may have brought another VM's."""
        # With -p, bash skips the file in BASH_ENV, which may print a banner.
        answer = subprocess.run(
            ["bash", "-pc", self.parameters["vm_id_script"]], capture_output=True, text=True, timeout=300
        )
        vm_id = answer.stdout.strip()
        if answer.returncode or not vm_id:
            raise RuntimeError("the cloud did not tell this VM its id: " + answer.stderr.strip())
        fleet, pool, cloud, launch = (self.parameters[key] for key in ("fleet", "pool", "cloud", "launch"))
        return {"pool": pool, "cloud": cloud, "launch": launch, "vm": vm_id, "worker": f"{fleet}:{pool}:{vm_id}"}
