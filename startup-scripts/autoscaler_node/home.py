"""The folder that holds all that a VM knows about itself."""

from __future__ import annotations

import json
import os
import subprocess
from pathlib import Path
from typing import Any

SECRETS = "secrets.json"


class Home:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).absolute()
        self.bundle = self.path / "bundle"
        # Two files, since the user data writes the first anew whenever it runs.
        self.parameters: dict[str, Any] = self.read("parameters.json", {}) | self.read(SECRETS, {})

    def read(self, name: str, default: Any = None) -> Any:
        try:
            return json.loads((self.path / name).read_bytes())
        except FileNotFoundError:
            return default

    def write(self, name: str, value: Any) -> None:
        """All or nothing, and once it returns, no power cut takes it back."""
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
        """Who this VM is according to its cloud, whatever a disk image may have carried over from another."""
        answer = subprocess.run(
            ["bash", "-c", self.parameters["vm_id_script"]], capture_output=True, text=True, timeout=300
        )
        vm_id = answer.stdout.strip()
        if answer.returncode or not vm_id:
            raise RuntimeError("the cloud did not tell this VM its id: " + answer.stderr.strip())
        fleet, pool, cloud, launch = (self.parameters[key] for key in ("fleet", "pool", "cloud", "launch"))
        return {"pool": pool, "cloud": cloud, "launch": launch, "vm": vm_id, "worker": f"{fleet}:{pool}:{vm_id}"}
