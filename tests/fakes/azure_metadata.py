"""The instance metadata service of one VM of the fake Azure, on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit


def vm_token(audience):
    return f"planted-vm-token-for-{audience}"


class FakeMetadata(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.vm = None
        self.identities = ["system"]
        """`system`, and the resource ids of user-assigned ones."""
        self.ephemeral_disk = False
        self.failures = []
        """Statuses with which the next requests are answered."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, path, query, headers):
        if self.failures:
            return self.failures.pop(0), {}
        if headers["Metadata"] != "true" or "api-version" not in query or headers["User-Agent"] != "cloud-autoscaler":
            return 400, {"error": "Bad request"}
        if path == "/metadata/instance/compute":
            disk = {"diffDiskSettings": {"option": "Local" if self.ephemeral_disk else ""}}
            return 200, {"name": self.vm.name, "resourceId": self.vm.resource_id, "storageProfile": {"osDisk": disk}}
        if path == "/metadata/identity/oauth2/token":
            usual = self.identities[0] if len(self.identities) == 1 else "system"
            if query.get("msi_res_id", usual) not in self.identities:
                return 400, {"error": "invalid_request", "error_description": "Identity not found"}
            return 200, {"access_token": vm_token(query["resource"])}
        return 404, {"error": "Not found"}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        status, body = self.server.answer(url.path, dict(parse_qsl(url.query)), self.headers)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass
