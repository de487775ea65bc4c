"""The alert rules and the Grafana dashboard's queries, as Prometheus's own tool reads and evaluates them."""

import contextlib
import json
import os
import shutil

import pytest
import yaml

from tests.system.harness import host
from tests.web.deployed import RULES_FILE, alert_rules, grafana_queries

pytestmark = pytest.mark.integration

OURS = 'job="autoscaler",instance="a"'
RISES = "0x30 1x90"
# By alert: its series a minute apart, when it must be silent and when it must fire, and its summary then.
CASES = {
    "Down": ({"up": "1x30 0x90"}, 33, 37, "The autoscaler a does not answer"),
    "NoLeader": (
        {"autoscaler_leader": "1x30 0x90", 'autoscaler_build_info fleet="acme"': "1x120"},
        33,
        37,
        "No controller runs fleet acme",
    ),
    "LoopStuck": ({"autoscaler_loop_stuck": RISES}, 31, 33, "The loop of a is stuck"),
    "ClearMLUnreachable": ({"autoscaler_clearml_up": "1x9 0 1x19 0x90"}, 33, 40, "a cannot read ClearML"),
    "CloudUnreachable": (
        {
            'autoscaler_cloud_up cloud="aws"': "1x120",
            'autoscaler_cloud_last_listing_timestamp_seconds cloud="aws"': "0+60x30 1800x90",
        },
        40,
        47,
        "The VMs of cloud aws cannot be listed",
    ),
    "StoreFailing": ({"autoscaler_store_up": "1x30 0x90"}, 33, 37, "a cannot write its state database"),
    "ReloadRefused": ({"autoscaler_config_last_reload_successful": "1x30 0x90"}, 38, 42, "a refused its new config"),
    "NotificationsDropped": (
        {"autoscaler_notifications_dropped_total": RISES},
        30,
        32,
        "A receiver of a takes no notifications",
    ),
    "BrakeOn": (
        {'autoscaler_brake_spared_vms pool="gpu"': "0x30 4x90"},
        32,
        34,
        "4 VMs of pool gpu fell silent at once",
    ),
    "TasksWaiting": (
        {
            'autoscaler_queue_oldest_task_age_seconds pool="gpu",queue="train"': "0+60x120",
            'autoscaler_blocked_tasks pool="gpu",reason="at-max"': "5x48 0x70",
        },
        55,
        60,
        "A task has waited in train for 1h 0m 0s",
    ),
    "NoCapacity": (
        {'autoscaler_blocked_tasks pool="gpu",reason="no-capacity"': "0x30 3x5 0 3x5 0 3x70"},
        44,
        47,
        "No cloud has capacity for pool gpu",
    ),
    "LaunchesRefused": (
        {
            'autoscaler_launch_failures_total pool="gpu",cloud="aws",code="auth"': RISES,
            'autoscaler_launch_failures_total pool="gpu",cloud="aws",code="capacity"': "0+1x120",
        },
        30,
        32,
        "Cloud aws refuses the launches of pool gpu (auth)",
    ),
    "BootsFailing": (
        {
            'autoscaler_boot_failures_total pool="gpu",reason="boot-failed"': "0x30 2x90",
            'autoscaler_boot_failures_total pool="gpu",reason="boot-timeout"': "0x40 1x80",
        },
        40,
        42,
        "VMs of pool gpu fail to boot",
    ),
    "BootsSlow": (
        {
            'autoscaler_boot_duration_seconds_bucket pool="gpu",le="600"': "0x120",
            'autoscaler_boot_duration_seconds_bucket pool="gpu",le="900"': RISES,
            'autoscaler_boot_duration_seconds_bucket pool="gpu",le="+Inf"': RISES,
        },
        44,
        47,
        "One boot in ten of pool gpu takes over 14m 30s",
    ),
    "ProbeRegression": (
        {'autoscaler_probe_findings_total pool="gpu",code="regression"': RISES},
        30,
        32,
        "New VMs of pool gpu reach ClearML more slowly than usual",
    ),
    "TasksLost": (
        {'autoscaler_tasks_lost_total pool="gpu"': RISES},
        30,
        32,
        "Tasks of pool gpu lost their VM and were not requeued",
    ),
    "BudgetLow": (
        {'autoscaler_budget_used period="day"': "0+1x120", 'autoscaler_budget_limit period="day"': "100x120"},
        100,
        85,
        "The fleet has used 85% of its budget per day",
    ),
    "BudgetSpent": (
        {
            'autoscaler_budget_used pool="gpu",period="day"': "0+1x120",
            'autoscaler_budget_limit pool="gpu",period="day"': "100x120",
        },
        99,
        100,
        "gpu has spent its budget per day",
    ),
}


@pytest.fixture(scope="module")
def promtool(tmp_path_factory):
    program = shutil.which("promtool") or _unpack(tmp_path_factory.mktemp("promtool"))
    return lambda *arguments: host.run(program, *arguments)


def _unpack(folder):
    """Debian 12 has it only in the server's package, which would start a service if it were installed."""
    if host.obstacle():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("no promtool on PATH, and no way to get it")
    with host.apt(), contextlib.chdir(folder):
        package = "promtool" if host.run("apt-cache", "search", "--names-only", "^promtool$") else "prometheus"
        host.run("apt-get", "download", package)
    host.run("dpkg-deb", "--extract", *folder.glob("*.deb"), folder)
    return folder / "usr/bin/promtool"


def test_the_rules_are_valid(promtool):
    assert f"SUCCESS: {len(alert_rules())} rules found" in promtool("check", "rules", "--lint-fatal", RULES_FILE)


def test_each_rule_fires_for_its_fault_and_not_before(promtool, tmp_path):
    rules = {rule["alert"].removeprefix("Autoscaler"): rule for rule in alert_rules()}
    assert rules.keys() == CASES.keys()
    tests = []
    for name, (series, silent_at, fires_at, summary) in CASES.items():
        rule, selectors = rules[name], [selector.partition(" ") for selector in series]
        given = ",".join(filter(None, (OURS, selectors[0][2])))
        labels = {key: json.loads(value) for key, value in (pair.split("=") for pair in given.split(","))}
        description = rule["annotations"]["description"]
        for key, value in labels.items():
            description = description.replace(f"{{{{ $labels.{key} }}}}", value)
        # These rules aggregate some labels away.
        dropped = {"BootsFailing": "reason", "BootsSlow": "le"}.get(name)
        labels = {"fleet": "acme"} if name == "NoLeader" else {k: v for k, v in labels.items() if k != dropped}
        alert = {
            "exp_labels": labels | rule["labels"],
            "exp_annotations": {"summary": summary, "description": description},
        }
        inputs = [
            {"series": f"{metric}{{{OURS},{more}}}", "values": values}
            for (metric, _, more), values in zip(selectors, series.values(), strict=True)
        ]
        checks = [
            {"alertname": rule["alert"], "eval_time": f"{minute}m", "exp_alerts": alerts}
            for minute, alerts in ((silent_at, []), (fires_at, [alert]))
        ]
        tests.append({"name": name, "interval": "1m", "input_series": inputs, "alert_rule_test": checks})
    (file := tmp_path / "tests.yaml").write_text(yaml.safe_dump({"rule_files": [str(RULES_FILE)], "tests": tests}))
    assert "SUCCESS" in promtool("test", "rules", file)


def test_every_query_of_the_grafana_dashboard_parses(promtool, tmp_path):
    rules = [{"record": f"query_{number}", "expr": query} for number, (query, _) in enumerate(grafana_queries())]
    (file := tmp_path / "queries.yaml").write_text(yaml.safe_dump({"groups": [{"name": "grafana", "rules": rules}]}))
    assert f"SUCCESS: {len(rules)} rules found" in promtool("check", "rules", file)
