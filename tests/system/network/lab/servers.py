"""The sandbox and a files server behind TLS, and a proxy that leads to them alone."""

import itertools
import socket
import ssl
import sys
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

import trustme

from autoscaler.sandbox import Api
from autoscaler.sandbox.wire import ApiHandler
from tests.system.network.lab import addresses

# Enough for the handshake to need full-size packets, as a real chain does.
_INTERMEDIATES = 4


def start(folder, faults):
    """Returns the sandbox's API."""
    ahead_s = timedelta(days=2).total_seconds() if "clock-behind" in faults else 0
    api = Api(lambda: time.time() + ahead_s)
    servers = (
        _TlsServer(api, _tls_context(folder, faults), faults),
        _Server((addresses.PROXY, addresses.PROXY_PORT), _Proxy),
    )
    for server in servers:
        threading.Thread(target=server.serve_forever, args=(None,), daemon=True).start()
    return api


def _tls_context(folder, faults):
    trusted, other = trustme.CA(path_length=_INTERMEDIATES), trustme.CA(path_length=_INTERMEDIATES)
    trusted.cert_pem.write_to_path(folder / "ca.pem")
    signer = other if "tls-untrusted" in faults else trusted
    for _ in range(_INTERMEDIATES):
        signer = signer.create_child_ca()
    not_before = datetime.now(UTC) + timedelta(days=1 if "clock-behind" in faults else -1)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate = signer.issue_cert(*addresses.NAMES, addresses.API_V4, *addresses.API_V6, not_before=not_before)
    certificate.configure_cert(context)
    return context


class _Server(ThreadingTCPServer):
    request_queue_size = 1024
    daemon_threads = True

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)


class _TlsServer(_Server):
    address_family = socket.AF_INET6

    def __init__(self, api, context, faults):
        self._api, self._context, self.faults = api, context, faults
        self.answers = itertools.count(1)
        super().__init__(("::", 443), _Site)

    def finish_request(self, request, client_address):
        """In the connection's own thread, so that a stalled handshake holds up no other."""
        if "server-mute" in self.faults:
            _ignore(request)
            return
        if "tls-slow" in self.faults:
            time.sleep(2)
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self._context.wrap_socket(request, server_side=True) as secured:
            if "server-hangs" in self.faults:
                _ignore(secured)
            else:
                _Site(self._api, secured, client_address, self)


def _ignore(connection):
    while connection.recv(65536):
        pass


class _Site(ApiHandler):
    def do_POST(self):
        faults = self.server.faults
        if "server-slow" in faults:
            time.sleep(1)
        if "no-keepalive" in faults:
            self.close_connection = True
        if "server-errors" in faults and next(self.server.answers) % 5 == 0:
            self._send_plain(HTTPStatus.SERVICE_UNAVAILABLE)
        elif self.headers.get("Host", "").startswith(addresses.FILES_NAME):
            self._send_plain(HTTPStatus.OK if self.path == "/" else HTTPStatus.NOT_FOUND)
        elif self.command == "HEAD":
            self._send_plain(HTTPStatus.METHOD_NOT_ALLOWED)
        else:
            super().do_POST()

    do_GET = do_HEAD = do_PUT = do_POST

    def _send_plain(self, status):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(status)
        self.send_header("Content-Length", str(len(status.phrase)))
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(status.phrase.encode())


class _Proxy(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_CONNECT(self):
        if self.path not in [f"{name}:443" for name in addresses.NAMES]:
            self.send_error(HTTPStatus.FORBIDDEN)
            return
        with socket.socket() as upstream:
            upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            upstream.connect((addresses.API_V4, 443))
            self.send_response(HTTPStatus.OK)
            self.end_headers()
            downwards = threading.Thread(target=_copy, args=(upstream, self.connection), daemon=True)
            downwards.start()
            _copy(self.connection, upstream)
            downwards.join()

    def log_message(self, *_):
        pass


def _copy(source, sink):
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
