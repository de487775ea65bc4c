"""Debian's own sshd and Docker registry. They are unpacked and not installed, so that no service starts here.

They listen at every address, and so are only for use within `private_network`.
"""

import ctypes
import fcntl
import hashlib
import json
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.system.harness import host
from tests.system.harness.waiting import wait_for

SSH_PORT = 2222
# In a mount namespace, sshd gets the users and the folders that it needs.
START_SSHD = """
set -e
mount --bind passwd /etc/passwd
mount -t tmpfs -o mode=755 sshd /run
mkdir /run/sshd
cp -r git /run/git
chown -R 65534 /run/git
exec "$0/usr/sbin/sshd" -D -e -f "$PWD/sshd_config"
"""
USERS = "root:*:0:0::/root:/bin/sh\nsshd:*:65533:65534::/run/sshd:/bin/false\ngit:*:65534:65534::/run/git:/bin/sh\n"


def cached_packages(image):
    """A folder with the servers in `unpacked`, and in `apt` a repository with what a guest lacks for ssh."""
    folder = image.rootfs.with_name("private-servers")
    with (host.CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            draft = Path(tempfile.mkdtemp(dir=folder.parent))
            (draft / "apt/partial").mkdir(parents=True)
            shutil.copy(image.rootfs / "var/lib/dpkg/status", draft)
            places = [f"-oDir::State::status={draft}/status", f"-oDir::Cache={draft}", "-oDir::Cache::Archives=apt"]
            only_fetch = ["--yes", "--download-only", "--no-install-recommends", *places]
            with host.apt():
                host.run("apt-get", "install", *only_fetch, "openssh-server", "docker-registry")
            for package in (draft / "apt").glob("*.deb"):
                host.run("dpkg-deb", "--extract", package, draft / "unpacked")
            host.run("sh", "-c", 'cd "$0" && dpkg-scanpackages . >Packages', draft / "apt")
            draft.rename(folder)
    return folder


@contextmanager
def serve_git(packages, folder, *, host_key, authorized_key):
    """The repositories in `folder`/git, to the user git."""
    (folder / "passwd").write_text(USERS)
    (folder / "host_key").touch(0o600)
    (folder / "host_key").write_text(host_key)
    (folder / "git/authorized_keys").write_text(authorized_key + "\n")
    unpacked = packages / "unpacked"
    settings = {
        "ListenAddress": f"0.0.0.0:{SSH_PORT}",
        "HostKey": folder / "host_key",
        "AuthorizedKeysFile": "authorized_keys",
        "AuthenticationMethods": "publickey",
        "AllowUsers": "git",
        "PidFile": "none",
    }
    # From OpenSSH 9.8 it is several programs.
    for program in unpacked.glob("usr/lib/openssh/sshd-*"):
        settings[f"Sshd{program.name.removeprefix('sshd-').title()}Path"] = program
    (folder / "sshd_config").write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
    libraries = ":".join(map(str, unpacked.glob("**/*-linux-gnu")))
    command = ["env", f"LD_LIBRARY_PATH={libraries}", "unshare", "--mount", "sh", "-c", START_SSHD, unpacked]
    with _running(command, folder, SSH_PORT):
        yield


class Registry:
    """At port 443, for each of `names`."""

    def __init__(self, packages, folder, authority, names):
        self._program, self._folder = packages / "unpacked/usr/bin/docker-registry", folder
        self._logins = {}
        self._uploader = "uploader", secrets.token_hex()
        self.set_password(*self._uploader)
        authority.issue_cert("127.0.0.1", *names).private_key_and_cert_chain_pem.write_to_path(folder / "tls.pem")
        self._tls = httpx.create_ssl_context()
        authority.configure_trust(self._tls)

    @contextmanager
    def running(self):
        config = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(self._folder / "storage")}},
            "http": {"addr": ":443", "tls": {"certificate": "tls.pem", "key": "tls.pem"}},
            "auth": {"htpasswd": {"realm": "team", "path": "htpasswd"}},
        }
        (self._folder / "config.yml").write_text(json.dumps(config))
        with _running([self._program, "serve", "config.yml"], self._folder, 443):
            yield self

    def set_password(self, user, password):
        """At once, and in place of the user's last one."""
        crypt = ctypes.CDLL("libcrypt.so.1").crypt
        crypt.restype = ctypes.c_char_p
        self._logins[user] = crypt(password.encode(), f"$2b$04${secrets.token_hex(11)}".encode()).decode()
        draft = self._folder / "htpasswd.new"
        draft.write_text("".join(f"{name}:{digest}\n" for name, digest in self._logins.items()))
        draft.replace(self._folder / "htpasswd")

    def push(self, name, layer, env=()):
        """An image of one layer, which is a tar file."""
        with httpx.Client(auth=self._uploader, verify=self._tls, trust_env=False, timeout=120) as client:
            url, kind = f"https://127.0.0.1/v2/{name}", "application/vnd.oci.image"

            def upload(data, media):
                digest = "sha256:" + hashlib.sha256(data).hexdigest()
                place = client.post(f"{url}/blobs/uploads/").raise_for_status().headers["Location"]
                client.put(f"{place}&digest={digest}", content=data).raise_for_status()
                return {"mediaType": f"{kind}.{media}", "size": len(data), "digest": digest}

            files = upload(layer.read_bytes(), "layer.v1.tar")
            config = {
                "os": "linux",
                "config": {"Env": env},
                "rootfs": {"type": "layers", "diff_ids": [files["digest"]]},
            }
            config["architecture"] = host.run("dpkg", "--print-architecture").strip()
            described = upload(json.dumps(config).encode(), "config.v1+json")
            manifest = {"schemaVersion": 2, "config": described, "layers": [files]}
            headers = {"Content-Type": f"{kind}.manifest.v1+json"}
            client.put(f"{url}/manifests/latest", content=json.dumps(manifest), headers=headers).raise_for_status()


@contextmanager
def _running(command, folder, port):
    def listens():
        assert server.poll() is None, (folder / "server.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with (folder / "server.log").open("wb") as log:
        server = subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", *command], cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    try:
        wait_for(listens, f"a server at port {port}")
        yield
    finally:
        server.kill()
        server.wait()
