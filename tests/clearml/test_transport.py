"""How the controller's client and the VM's get to the server."""

import socket
import time
from contextlib import nullcontext

import psutil
import pytest

from autoscaler.clearml.session import ClearMLError, LoginRefused
from autoscaler.sandbox import Sandbox
from autoscaler.sandbox.services import ENDPOINTS
from autoscaler_node.clearml.api import ApiError
from tests.clearml.clients import node_api, session, works
from tests.support.relay import proxy, serving, splice, tls_front


@pytest.fixture(params=["controller", "vm"])
def client(request, tmp_path, sandbox):
    if request.param == "controller":
        return session
    return lambda url, **settings: node_api(tmp_path, url, sandbox.call("auth.login")["token"], **settings)


def test_path_in_the_base_url(client, sandbox):
    assert works(client(f"{sandbox.url}/api"))


def test_own_ca(client, sandbox):
    with tls_front(sandbox.port) as (url, ca_pem):
        assert works(client(url, ca_pem=ca_pem))
        assert works(client(url, verify_certificate=False))
        with pytest.raises((ClearMLError, ApiError), match="CERTIFICATE_VERIFY_FAILED"):
            works(client(url))


@pytest.mark.parametrize("secure", [False, True])
def test_proxy_with_a_password(client, sandbox, secure):
    front = tls_front(sandbox.port) if secure else nullcontext((sandbox.url, None))
    with front as (url, ca_pem), proxy() as (address, methods):
        assert works(client(url, ca_pem=ca_pem, proxy=address))
    assert methods == ["CONNECT" if secure else "POST"]


@pytest.mark.parametrize(("no_proxy", "proxied"), [("example.test", True), ("example.test,127.0.0.1", False)])
def test_proxy_variables(client, sandbox, monkeypatch, no_proxy, proxied):
    with proxy() as (address, methods):
        monkeypatch.setenv("HTTP_PROXY", address)
        monkeypatch.setenv("NO_PROXY", no_proxy)
        assert works(client(sandbox.url))
    assert bool(methods) == proxied


def test_web_page_in_place_of_the_api_is_named(client):
    def web_app(connection):
        connection.recv(65536)
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\n<html>")
        connection.recv(65536)

    with serving(web_app) as port, pytest.raises((ClearMLError, ApiError), match=r"no ClearML answer|not from ClearML"):
        works(client(f"http://127.0.0.1:{port}"))


@pytest.mark.parametrize(
    "opening", [b"", b"HTTP/1.1 200 OK\r\nX-Slow: ", b"HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\n"]
)
def test_silent_or_dripping_server_meets_the_deadline(opening):
    def drip(connection):
        connection.sendall(opening)
        for _ in range(100):
            time.sleep(0.05)
            connection.sendall(b"x" if opening else b"")

    with serving(drip) as port, pytest.raises(ClearMLError, match=r"did not answer auth.login in 0.3 s"):
        works(session(f"http://127.0.0.1:{port}", deadline=0.3))


@pytest.mark.parametrize("proxied", [False, True])
def test_connections_are_kept_alive_within_a_nats_patience(sandbox, proxied):
    with tls_front(sandbox.port) as (url, ca_pem), proxy() as (address, _):
        client = session(url, ca_pem=ca_pem, proxy=address if proxied else None)
        assert works(client)
        port = int((address if proxied else url).rpartition(":")[2])
        [ours] = [c for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == port]
        with socket.fromfd(ours.fd, socket.AF_INET, socket.SOCK_STREAM) as connection:
            assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            idle = getattr(socket, "TCP_KEEPIDLE", None) or socket.TCP_KEEPALIVE
            assert connection.getsockopt(socket.IPPROTO_TCP, idle) <= 60


def test_token_alone_is_renewed_for_longer_than_it_lasts():
    now = [time.time()]
    with Sandbox(clock=lambda: now[0]) as sandbox:
        token = sandbox.call("auth.login", {"expiration_sec": 60})["token"]
        client = session(sandbox.url, clock=lambda: now[0], token=token)
        for _ in range(5):
            assert works(client)
            now[0] += 20 * 86400
        with pytest.raises(LoginRefused) as refusal:
            works(session(sandbox.url, token=token))
    assert token not in str(refusal.value)


def test_key_pair_logs_in_again_when_the_server_forgets_its_tokens():
    with Sandbox() as first, Sandbox() as second:
        ports, connections = [first.port], []
        with serving(lambda connection: connections.append(connection) or splice(connection, ports[-1])) as port:
            client = session(f"http://127.0.0.1:{port}")
            assert works(client)
            ports.append(second.port)
            connections[0].shutdown(socket.SHUT_RDWR)
            assert works(client)


def test_server_clock_is_read_from_its_answers():
    with Sandbox(clock=lambda: time.time() + 5000) as sandbox:
        client = session(sandbox.url)
        assert works(client)
    assert client.now() == pytest.approx(time.time() + 5000, abs=30)


def test_vm_outlives_its_boot_token_across_a_restart(tmp_path):
    now = [time.time()]
    with Sandbox(clock=lambda: now[0]) as sandbox:
        token = sandbox.call("auth.login", {"expiration_sec": 60})["token"]
        assert works(node_api(tmp_path, sandbox.url, token))
        now[0] += 86400
        assert works(node_api(tmp_path, sandbox.url, token))


@pytest.mark.parametrize("pop", ["queues.get_next_task", "queues.remove_task"])
def test_vm_repeats_a_read_on_a_closed_connection_but_never_a_pop(tmp_path, sandbox, pop):
    connections = []
    [queue] = sandbox.call("queues.get_all")["queues"]
    with serving(lambda connection: connections.append(connection) or splice(connection, sandbox.port)) as port:
        api = node_api(tmp_path, f"http://127.0.0.1:{port}", sandbox.call("auth.login")["token"])
        assert works(api)
        connections[-1].shutdown(socket.SHUT_RDWR)
        assert works(api)
        connections[-1].shutdown(socket.SHUT_RDWR)
        with pytest.raises(ApiError):
            api.call(pop, queue=queue["id"], task="any")
    assert len(connections) == 2


def test_vm_does_not_repeat_a_change_of_status_that_may_yet_arrive(tmp_path, sandbox, monkeypatch):
    monkeypatch.setattr("autoscaler_node.clearml.api.TIMEOUT_S", 1)
    connections = []
    task = sandbox.call("tasks.create", {"name": "job", "type": "training"})["id"]
    with serving(lambda connection: connections.append(connection) or splice(connection, sandbox.port)) as port:
        api = node_api(tmp_path, f"http://127.0.0.1:{port}", sandbox.call("auth.login")["token"])
        assert works(api)
        monkeypatch.setitem(ENDPOINTS, "tasks.started", lambda *_: time.sleep(1.5) or {})
        with pytest.raises(ApiError, match="timed out"):
            api.call("tasks.started", task=task)
    assert len(connections) == 1


def test_vm_in_a_hurry_soon_gives_up_on_a_server_that_hangs(tmp_path, monkeypatch):
    monkeypatch.setattr("autoscaler_node.clearml.api.HURRIED_TIMEOUT_S", 0.1)
    with serving(lambda _: time.sleep(3)) as port, pytest.raises(ApiError, match="timed out"):
        api = node_api(tmp_path, f"http://127.0.0.1:{port}", "token")
        api.hurry()
        works(api)
