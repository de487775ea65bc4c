"""Secrets put into the config, and the search for them in everything that others can read."""

import gzip
import json
import re

from tests.system.harness.fleet import SECRET_KEY

API_KEY = "planted-api-key-5f1c"
GIT = {"user": "bot", "password": "planted-git-password-9d2e"}


def leaks(fleet, instance, *, in_user_data=True, **more):
    """Pairs of a place and a secret found there. `more` holds further secrets by name."""
    guest = fleet.guests[instance.id]
    user_data = gzip.decompress(instance.user_data).decode()
    # Without these, finding nothing would prove nothing.
    assert (API_KEY in user_data, GIT["password"] in user_data) == (in_user_data, in_user_data)
    secrets = {
        "agent.env": API_KEY,
        "agent.git": GIT["password"],
        "the controller's key": SECRET_KEY,
        "the boot token": re.search(r'"token": ?"([^"]+)"', user_data)[1],
        "the renewed token": json.loads(guest.read("/var/lib/autoscaler/token.json")),
        **more,
    }
    places = {
        "console": guest.console(),
        "journal": guest.journal(),
        "cloud-init's logs": guest.run("cat", "/var/log/cloud-init.log", "/var/log/cloud-init-output.log"),
        "boot log": guest.read("/var/lib/autoscaler/boot.log"),
        "command lines": guest.run("ps", "-eww", "-o", "args"),
        "mailboxes": json.dumps(fleet.project()),
        "bundle": fleet.bundle_text(),
        "controller's log": fleet.controller_log(),
        "plan": fleet.command("plan", "--json"),
        "status": fleet.command("status", "--json"),
    }
    assert all(places.values())
    return [(place, name) for place, text in places.items() for name, secret in secrets.items() if secret in text]
