"""Calls that a VM makes under its own identity: to the metadata service, and to its cloud's other services."""

from __future__ import annotations

import http.client
import importlib
import random
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from urllib.parse import urlsplit

from autoscaler_node.route import USER_AGENT, Route

T = TypeVar("T")
TIMEOUT_S = 10
# Azure asks for 70 s of patience while its metadata service is updated.
PAUSES_S = (0.5, 1, 2, 4, 8, 15, 20, 20)


class Refused(RuntimeError):
    def __init__(self, message: str, *, passing: bool, remedy: str = "") -> None:
        super().__init__(message)
        self.passing = passing
        self.remedy = remedy


class Cloud:
    def __init__(self, parameters: dict[str, Any], pauses_s: Sequence[float] | None = None) -> None:
        self.identity: dict[str, str] = parameters["identity"]
        self.env: dict[str, str] = parameters["env"]
        # Not to check ClearML's certificate is no reason to trust anyone with the VM's identity.
        self._access = {**parameters, "verify_certificate": True}
        self._pauses_s = PAUSES_S if pauses_s is None else pauses_s
        self._remembered: dict[str, str] = {}
        # By name, as the user data has room for one cloud's module only.
        self._services = importlib.import_module("autoscaler_node.access." + self.identity["cloud"])

    def secret(self, name: str) -> bytes:
        services = self._services
        return bytes(self._tried(lambda: services.secret(self, name), f"read the secret {name}", services.TO_READ))

    def login(self, registry: str) -> tuple[str, str]:
        services = self._services
        user, password = self._tried(lambda: services.login(self, registry), f"log in to {registry}", services.TO_PULL)
        return user, password

    def metadata(self, path: str, headers: dict[str, str], method: str = "GET") -> str:
        """Never by a proxy. Every failure may pass, as a new VM can be up before its identity is."""
        if path not in self._remembered:
            link = http.client.HTTPConnection(urlsplit(self.identity["metadata_endpoint"]).netloc, timeout=TIMEOUT_S)
            try:
                self._remembered[path] = _exchange(link, "the metadata service", method, path, headers, None)
            except Refused as error:
                raise Refused(str(error), passing=True, remedy=f"Give the VM {self._services.IDENTITY}") from None
        return self._remembered[path]

    def call(self, url: str, headers: dict[str, str], body: bytes | None = None) -> str:
        """It follows no redirect, which would take the VM's token elsewhere."""
        route = Route(url, self._access)
        target = route.url._replace(scheme="", netloc="").geturl()
        link = http.client.HTTPConnection(*route.first_hop, timeout=TIMEOUT_S)
        if route.tls:
            link = http.client.HTTPSConnection(*route.first_hop, timeout=TIMEOUT_S, context=route.tls)
            if route.proxy:
                link.set_tunnel(*route.server, route.proxy_headers)
        elif route.proxy:
            target, headers = url, {**headers, **route.proxy_headers}
        return _exchange(link, route.server[0], "POST" if body else "GET", target, headers, body)

    def _tried(self, work: Callable[[], T], purpose: str, permission: str) -> T:
        pauses = list(self._pauses_s)
        while True:
            try:
                return work()
            except (ValueError, LookupError, TypeError):
                # Their own messages may quote the answer, secret and all.
                raise RuntimeError(f"cannot {purpose}: the answer is not in the service's form") from None
            except Refused as error:
                if not (error.passing and pauses):
                    grant = f"Check the name, and that the VM's identity has {permission}"
                    remedy = error.remedy or ("Check that the VM can reach that service" if error.passing else grant)
                    raise RuntimeError(f"cannot {purpose}: {error}. {remedy}") from None
            self._remembered.clear()
            # VMs that were launched together are throttled together.
            time.sleep(pauses.pop(0) * random.uniform(1, 1.5))


def _exchange(
    link: http.client.HTTPConnection, who: str, method: str, target: str, headers: dict[str, str], body: bytes | None
) -> str:
    try:
        link.request(method, target, body, {**headers, **USER_AGENT})
        response = link.getresponse()
        text = response.read().decode(errors="replace")
    except (OSError, http.client.HTTPException) as error:
        raise Refused(f"no answer from {who}: {error!r}", passing=True) from None
    finally:
        link.close()
    if response.status != 200:
        # AWS throttles with a 400.
        passing = response.status in (408, 429) or response.status >= 500 or "ThrottlingException" in text
        said = " ".join(text.split())[:400]
        raise Refused(f"{who} answered HTTP {response.status} {said}".strip(), passing=passing)
    return text
