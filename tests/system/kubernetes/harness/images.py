"""Small container images, none of which has clearml-agent."""

import hashlib
import io
import json
import platform
import tarfile
from pathlib import Path

from tests.system.harness import host
from tests.system.harness.package_sources import cached

BUILD_SCRIPT = Path(__file__).with_name("build_layers.sh")
REGISTRY = "registry.team.test"
"""It answers 404 to every pull, so a node has only the images that it is given."""
BLUE, GREEN, RED = (f"{REGISTRY}/{name}:1" for name in ("blue", "green", "red"))
"""These have bash, git, and Python with venv."""
NO_VENV = f"{REGISTRY}/no-venv:1"
"""Its Python has neither pip nor ensurepip, as on plain Debian or Ubuntu."""
NO_GIT = f"{REGISTRY}/no-git:1"
MISSING = f"{REGISTRY}/missing:1"
PAUSE = f"{REGISTRY}/pause:1"
NAME_FILE = "/etc/image-name"
"""Each image has its own name in this file."""
LAYERS = dict.fromkeys((BLUE, GREEN, RED), ("base", "git", "venv")) | {
    NO_VENV: ("base", "git"),
    NO_GIT: ("base", "venv"),
    PAUSE: ("base",),
}
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def cached_layers(image):
    """The folder that build_layers.sh has filled from the guests' `image`."""

    def build(folder):
        with host.apt():
            host.run("unshare", "--mount", "bash", BUILD_SCRIPT, folder, image.rootfs, image.served / "apt")

    return cached("layers", (image.rootfs, BUILD_SCRIPT.read_text()), build)


def standard_images(folder):
    """Each image of LAYERS, as `write_archive` takes them."""
    layers = {name: (folder / f"{name}.tar").read_bytes() for name in ("base", "git", "venv")}
    # The command is what holds a pod's namespaces open, in PAUSE.
    config = {"Env": [f"PATH={PATH}"], "Cmd": ["sleep", "infinity"]}
    return {
        image: ([*map(layers.get, names), tar_of({NAME_FILE[1:]: image.encode()})], config)
        for image, names in LAYERS.items()
    }


def write_archive(path, images):
    """In the format of `docker save`. `images` maps each name to its layers, as tars in bytes, and its OCI config."""
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
    distinct = {layer for layers, _ in images.values() for layer in layers}
    digests = {layer: hashlib.sha256(layer).hexdigest() for layer in distinct}
    files, manifest = {f"{digest}.tar": layer for layer, digest in digests.items()}, []
    for index, (name, (layers, config)) in enumerate(images.items()):
        rootfs = {"type": "layers", "diff_ids": [f"sha256:{digests[layer]}" for layer in layers]}
        description = {"architecture": architecture, "os": "linux", "config": config, "rootfs": rootfs}
        files[f"{index}.json"] = json.dumps(description).encode()
        names = [f"{digests[layer]}.tar" for layer in layers]
        manifest.append({"Config": f"{index}.json", "RepoTags": [name], "Layers": names})
    path.write_bytes(tar_of(files | {"manifest.json": json.dumps(manifest).encode()}))


def tar_of(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
