"""SIGHUP to the real `autoscaler run`."""

import signal
import socket
import threading
from pathlib import Path

import httpx
import pytest

from autoscaler.sandbox import Sandbox
from tests.support.commands import autoscaler, events, json_of, running, wait_for
from tests.support.configs import AWS, write_config
from tests.support.relay import serving
from tests.support.tasks import enqueue

pytestmark = pytest.mark.integration


def catches_sighup(process):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    return int(status["SigCgt"], 16) >> (signal.SIGHUP - 1) & 1


def test_bad_configs_are_refused_and_a_good_one_is_used_while_a_launch_hangs(tmp_path, sandbox, ec2, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    usual = {"url": sandbox.url, "top": {"listen": f"127.0.0.1:{port}"}, "max": 1}
    usual["machines"] = [{"cloud": "aws", "type": "g5.xlarge", "price_per_hour": 3600}]
    config = write_config(tmp_path, **usual)
    asked, release, answer = threading.Event(), threading.Event(), ec2.answer
    notified = bytearray()

    def hang_in_a_launch(action, *request):
        if action == "RunInstances":
            asked.set()
            release.wait(120)
        return answer(action, *request)

    def reload(outcome, **changes):
        before = len(events(config, outcome))
        write_config(tmp_path, **usual | changes)
        service.send_signal(signal.SIGHUP)
        return wait_for(lambda: events(config, outcome)[before:])[0]["message"]

    def receive(client):
        while chunk := client.recv(65536):
            notified.extend(chunk)
            if notified.endswith(b"}"):
                client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    with serving(receive) as receiver, running(config) as service, Sandbox() as another_server:
        wait_for(lambda: catches_sighup(service))
        service.send_signal(signal.SIGHUP)
        wait_for(lambda: events(config, "reloaded") and events(config, "started"))
        monkeypatch.setattr(ec2, "answer", hang_in_a_launch)
        for _ in range(3):
            enqueue(sandbox)
        assert asked.wait(90)
        usual["top"]["notify"] = {"urls": [f"json://127.0.0.1:{receiver}"], "gather_for": "0s"}
        reload("reloaded", max=2, clouds={"aws": AWS, "more": AWS | {"region": "eu-west-2"}})
        release.set()
        wait_for(lambda: len(events(config, "vm-booting")) == 2)

        refused = {
            "pools.gpu.max": {"max": "many"},
            "fleet cannot change": {"fleet": "other", "top": usual["top"] | {"state": "sqlite:///acme.db"}},
            "state, listen, listen_token and view_token cannot change": {"top": {"state": "sqlite:///other.db"}},
            "2 VMs in eu-west-1": {"clouds": {"aws": AWS | {"region": "eu-west-2"}}},
            "do not lead to the server": {"url": another_server.url},
        }
        for cause, changes in refused.items():
            assert cause in reload("reload-failed", **{"max": 9} | changes)
        wait_for(lambda: b"the old config stays" in notified)
        assert httpx.get(f"http://127.0.0.1:{port}/healthz").json() == {"status": "ok", "leader": True}
        assert len(ec2.instances) == 2

        reload("reloaded", max=3, url=f"{sandbox.url}/".replace("127.0.0.1", "localhost"))
        wait_for(lambda: len(events(config, "vm-booting")) == 3)
        service.terminate()
        assert service.wait(30) == 0
    assert (len(ec2.instances), events(config, "library")) == (3, [])
    assert json_of("cost", config)["total"]["cost"] > 0


def test_port_in_use_ends_run_before_anything_is_launched(tmp_path, sandbox, ec2):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        config = write_config(tmp_path, url=sandbox.url, min=1, top={"listen": f"127.0.0.1:{taken.getsockname()[1]}"})
        assert "cannot listen" in autoscaler("run", config, status=2).stderr
    assert not ec2.calls
