"""Converts `extra_configurations`: raw EC2 parameters, each of which overrides the resource's other keys."""

from importlib.metadata import entry_points
from typing import Any

from pydantic import ValidationError

from autoscaler.config.clouds import ENTRY_POINT_GROUP
from autoscaler.importer.section import Section, typed
from autoscaler.importer.tags import without_reserved


def lay_over(extra: Section, machine: dict[str, Any], options: dict[str, Any]) -> None:
    """Apply the parameters to a machine. Those without a key of their own in our config go to `run_instances`."""
    parameters = typed(extra.data)
    for name, target, key in (
        ("ImageId", machine, "image"),
        ("InstanceType", machine, "type"),
        ("KeyName", options, "key_name"),
    ):
        if parameters.pop(name, None) is not None:
            target[key] = extra.word(name)
    for name, key in (("SubnetId", "subnets"), ("SecurityGroupIds", "security_groups")):
        if parameters.pop(name, None) is not None:
            options[key] = extra.words(name)
    if parameters.pop("IamInstanceProfile", None):
        profile = extra.section("IamInstanceProfile")
        options["instance_profile"] = profile.word("Arn") or profile.word("Name")
    if parameters.pop("TagSpecifications", None):
        options["tags"] = _tags(extra) | options["tags"]  # The resource's own tags win: they were applied last.
    if isinstance(parameters.get("Placement"), dict):
        parameters["Placement"].pop("AvailabilityZone", None)
        zones = extra.section("Placement").words("AvailabilityZone")
        if options["zones"] and not zones:
            extra.warn("Placement", "replaces availability_zone, as it did before, and names no zone")
        options["zones"] = zones
    for interface in _mappings(parameters.get("NetworkInterfaces")):
        if interface.get("DeviceIndex") == 0 and "SubnetId" in interface:
            options["subnets"] = [str(interface.pop("SubnetId"))]
    market = parameters.get("InstanceMarketOptions")
    if isinstance(market, dict) and market.get("MarketType") == "spot":
        machine["spot"] = True
        del market["MarketType"]
    for name, value in parameters.items():
        options["run_instances"].pop(name, None)
        if value != {}:
            options["run_instances"] |= _allowed(extra, name, value)


def _tags(extra: Section) -> dict[str, str]:
    tags = {}
    for specification in _mappings(extra.data["TagSpecifications"]):
        for tag in _mappings(specification.get("Tags")):
            if tag.get("Key"):
                tags[str(tag["Key"])] = str(tag.get("Value") or "")
    extra.warn("TagSpecifications", "its tags now go on instances, volumes and network interfaces alike")
    return without_reserved(tags, extra, "TagSpecifications")


def _mappings(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _allowed(extra: Section, name: str, value: Any) -> dict[str, Any]:
    """Return the parameter without the parts that the provider refuses. Each refusal starts with a dotted path."""
    options_model = entry_points(group=ENTRY_POINT_GROUP)["aws"].load().options_model
    left, warned = {name: value}, False
    while True:
        try:
            options_model.model_validate({"run_instances": left})
        except ValidationError as error:
            objection = error.errors()[0]["msg"].removeprefix("Value error, ")
        else:
            return left
        pruned = _without(left, objection.split()[0].split("."))
        left = {} if pruned == left else pruned
        if not warned:
            extra.warn(name, f"left out{' in part' if left else ''}: {objection}")
        warned = True


def _without(data: Any, path: list[str]) -> Any:
    if isinstance(data, list):
        return [_without(item, path) for item in data]
    if not isinstance(data, dict) or path[0] not in data:
        return data
    rest = {name: value for name, value in data.items() if name != path[0]}
    return data | {path[0]: _without(data[path[0]], path[1:])} if path[1:] else rest
