"""The HTTP client with which a VM calls the ClearML API."""

from __future__ import annotations

import http.client
import json
import socket
import time
from typing import Any, Protocol

from autoscaler_node.home import Home
from autoscaler_node.route import USER_AGENT, Route

TIMEOUT_S = 20
HURRIED_TIMEOUT_S = 3
RENEW_EVERY_S = 3600

UNKNOWN_TASK = 101
WRONG_STATUS = 110
NAME_TAKEN = 801
POPS = ("queues.get_next_task", "queues.remove_task")
STATUS_CHANGES = ("tasks.started", "tasks.dequeue", "tasks.stop", "tasks.stopped", "tasks.failed")


class ApiError(Exception):
    """A call failed. `status` is 0 if no answer came, and `subcode` is 0 unless ClearML itself refused the call."""

    def __init__(self, message: str, status: int = 0, subcode: int = 0) -> None:
        super().__init__(message)
        self.status = status
        self.subcode = subcode


class Calls(Protocol):
    """Anything that can call the ClearML API: the real client, or a stand-in in the simulation."""

    def call(self, endpoint: str, **body: Any) -> Any: ...


class Api:
    """A client with one kept-alive connection. It renews its token, and keeps the newest on disk for a restart."""

    def __init__(self, home: Home, *, renews: bool = True) -> None:
        """Only one client in a process may renew the token."""
        self._home = home
        self._connection: http.client.HTTPConnection | None = None
        self._renew_at = 0.0 if renews else float("inf")
        self._timeout = TIMEOUT_S
        self.token: str = home.read("token.json", home.parameters["token"])

    def call(self, endpoint: str, **body: Any) -> Any:
        # This uses the wall clock, because the monotonic clock stands still while a VM is suspended.
        if time.time() >= self._renew_at:
            self.token = self._send("auth.login", {})["token"]
            self._renew_at = time.time() + RENEW_EVERY_S
            self._home.write("token.json", self.token)
        return self._send(endpoint, body)

    def hurry(self) -> None:
        """Switch to short timeouts, so that a server that hangs cannot use up the VM's last seconds."""
        self._timeout, self._connection, self._renew_at = HURRIED_TIMEOUT_S, None, float("inf")

    def _send(self, endpoint: str, body: dict[str, Any]) -> Any:
        reused = self._connection is not None
        connection = self._connection = self._connection or self._connect()
        headers = {"Authorization": "Bearer " + self.token, "Content-Type": "application/json", **USER_AGENT}
        route = self._route
        prefix = route.url.path
        if route.proxy and not route.tls:
            prefix = route.url.geturl()
            headers.update(route.proxy_headers)
        try:
            connection.request("POST", f"{prefix}/{endpoint}", json.dumps(body).encode(), headers)
            response = connection.getresponse()
            raw = response.read()
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            self._connection = None
            # Retry once, as the server may have closed an idle connection. Never repeat a pop: the first may have
            # worked.
            may_arrive_late = endpoint in STATUS_CHANGES and isinstance(error, socket.timeout)
            if reused and endpoint not in POPS and not may_arrive_late:
                return self._send(endpoint, body)
            raise ApiError(f"{endpoint} at {route.server[0]}: {error!r}") from None
        try:
            answer = json.loads(raw)
            meta, data = answer["meta"], answer["data"]
        except (ValueError, KeyError, TypeError):
            raise ApiError(f"{endpoint}: HTTP {response.status}, and not from ClearML", response.status) from None
        if response.status != 200:
            raise ApiError(f"{endpoint}: {meta.get('result_msg')}", response.status, meta.get("result_subcode", 0))
        return data

    def _connect(self) -> http.client.HTTPConnection:
        # The route is built for each connection, because init_script may have added a certificate authority.
        route = self._route = Route(self._home.parameters["api_server"], self._home.parameters)
        if not route.tls:
            return http.client.HTTPConnection(*route.first_hop, timeout=self._timeout)
        connection = http.client.HTTPSConnection(*route.first_hop, timeout=self._timeout, context=route.tls)
        if route.proxy:
            connection.set_tunnel(*route.server, route.proxy_headers)
        return connection
