import json
import os

from autoscaler.config import load_config

AWS = {"provider": "aws", "region": "eu-west-1"}


def write_config(folder, url="https://api.example.test", clouds=None, pools=None, fleet="acme", top=None, **pool):
    """With no `pools`, one pool `gpu` that serves `train`, to which `pool` adds. `top` holds more top-level keys."""
    clouds = clouds or {"aws": AWS}
    cloud = next(iter(clouds))
    machine = {"cloud": cloud, "type": "local" if clouds[cloud]["provider"] == "local" else "g5.xlarge"}
    defaults = {"queues": ["train"], "max": 10, "machines": [machine]}
    config = {
        "fleet": fleet,
        "clearml": {"api_server": url, "access_key": "the-access-key", "secret_key": "the-secret-key"},
        "clouds": clouds,
        "pools": {name: defaults | settings for name, settings in (pools or {"gpu": pool}).items()},
        **(top or {}),
    }
    path = folder / "config.yaml"
    path.write_text(json.dumps(config, indent=1, ensure_ascii=False))
    return path


def make_config(folder, **settings):
    # The authorities that this machine trusts would go into the user data.
    environ = {name: value for name, value in os.environ.items() if not name.endswith(("_CA_BUNDLE", "_CERT_FILE"))}
    return load_config(write_config(folder, **settings), environ=environ)
