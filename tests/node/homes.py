import json

from autoscaler_node.home import Home

TIMING = {"idle_s": 41, "interval_s": 11, "count": 3}


def make_home(folder, *, env=None, keepalive=TIMING, image=None, conf="", slots=1, gpus=None, local=True, **agent):
    """Of a local VM unless said otherwise, so that nothing outside `folder` is changed."""
    servers = dict.fromkeys(("api_server", "web_server", "files_server"), "http://127.0.0.1:9")
    parameters = servers | {"local": local, "env": env or {}, "git": {}, "verify_certificate": True}
    parameters |= {"token": "the-first-token", "ca_pem": None}
    defaults = {"version": "3.0.1", "package_manager": "pip", "cuda": None, "docker_arguments": [], "pre_pull": []}
    settings = {
        "agent": defaults | agent | {"docker_image": image},
        "keepalive": keepalive,
        "slots": slots,
        "gpus": gpus,
    }
    (folder / "bundle").mkdir(parents=True)
    (folder / "parameters.json").write_text(json.dumps(parameters | {"boot_timeout_s": 1200}))
    (folder / "bundle/settings.json").write_text(json.dumps(settings))
    (folder / "bundle/clearml.conf").write_text(conf)
    return Home(folder)


def with_parameters(home, **parameters):
    home.write("parameters.json", home.parameters | parameters)
    return Home(home.path)
