"""Defines the commands and their options. Each command imports its code when called, so that `--help` stays quick."""

import gc
import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from autoscaler import __version__
from autoscaler.service.failure import Failure
from autoscaler_node.escaping import harmless

app = typer.Typer(
    help="Grow and shrink pools of cloud VMs and Kubernetes pods that run ClearML tasks.",
    no_args_is_help=True,
    context_settings={"help_option_names": ["--help", "-h"]},
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="The config file.", show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
PriceFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Take prices from this saved `autoscaler offers --json`.")
]
PoolOrAll = Annotated[str | None, typer.Argument(metavar="[POOL]", help="The pool. The default is every pool.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"cloud-autoscaler {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    keep_open: Annotated[bool, typer.Option("--keep-open", help="Keep submitting tasks until Ctrl-C.")] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The dashboard's port; 0 picks a free one.")] = 0,
    as_json: Json = False,
) -> None:
    """Run a demo fleet on this machine, with no account."""
    from autoscaler.cli.demo.command import run_demo

    run_demo(keep_open=keep_open, port=port, as_json=as_json)


@app.command()
def init(
    file: Annotated[Path, typer.Argument(metavar="[FILE]", help="The file to write.")] = Path("config.yaml"),
    provider: Annotated[
        str | None, typer.Option("--provider", "--cloud", help="aws, gcp, azure, kubernetes or local.")
    ] = None,
    fleet: Annotated[str | None, typer.Option(help="The name that tags the VMs.")] = None,
    queue: Annotated[list[str] | None, typer.Option(help="A ClearML queue to serve. Repeatable.")] = None,
    machine_type: Annotated[str | None, typer.Option("--type", help="The machine type.")] = None,
    gpu: Annotated[str | None, typer.Option(metavar="MODEL", help="Choose the cheapest type with this GPU.")] = None,
    image: Annotated[str | None, typer.Option(help="The image, if not the cloud's default.")] = None,
    max_vms: Annotated[int | None, typer.Option("--max", help="The maximum number of VMs.")] = None,
    region: Annotated[str | None, typer.Option("--region", "--location", help="The region (AWS, Azure).")] = None,
    subnet: Annotated[list[str] | None, typer.Option(help="The subnet. Required on Azure; repeatable on AWS.")] = None,
    project: Annotated[str | None, typer.Option(help="The project id (GCP).")] = None,
    zone: Annotated[list[str] | None, typer.Option(help="A zone (GCP). Repeatable.")] = None,
    subscription: Annotated[str | None, typer.Option(help="The subscription id (Azure).")] = None,
    resource_group: Annotated[str | None, typer.Option(help="The resource group (Azure).")] = None,
    ssh_public_key: Annotated[str | None, typer.Option(help="An SSH public key, or its file (Azure).")] = None,
    namespace: Annotated[str | None, typer.Option(help="The pods' namespace (Kubernetes).")] = None,
    context: Annotated[str | None, typer.Option(help="The kubeconfig's context (Kubernetes).")] = None,
    cpus: Annotated[str | None, typer.Option(metavar="N", help="The CPUs of a pod (Kubernetes).")] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="The memory of a pod (Kubernetes).")] = None,
    gpus: Annotated[int | None, typer.Option(metavar="N", help="The GPUs of a pod (Kubernetes).")] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite FILE.")] = False,
) -> None:
    """Write a minimal config, from questions or flags."""
    from autoscaler.cli.init.command import write_config

    given = {
        "provider": provider,
        "fleet": fleet,
        "queue": queue,
        "type": machine_type,
        "gpu": gpu,
        "image": image,
        "max": max_vms,
        "region": region,
        "subnet": subnet,
        "project": project,
        "zone": zone,
        "subscription": subscription,
        "resource-group": resource_group,
        "ssh-public-key": ssh_public_key,
        "namespace": namespace,
        "context": context,
        "cpus": cpus,
        "memory": memory,
        "gpus": gpus,
    }
    write_config(file, {flag: value for flag, value in given.items() if value is not None}, force=force)


@app.command()
def offers(
    config: ConfigPath,
    gpu: Annotated[str | None, typer.Option(metavar="MODEL", help="Only types with this GPU, such as L4.")] = None,
    gpus: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="At least this many GPUs; 0 asks for none.")
    ] = None,
    cpus: Annotated[float, typer.Option(metavar="N", help="At least this many CPUs.", show_default=False)] = 0,
    memory: Annotated[float, typer.Option(metavar="GB", help="At least this much memory.", show_default=False)] = 0,
    as_json: Json = False,
) -> None:
    """List the clouds' machine types, with prices and quotas."""
    from autoscaler.cli.offers import show_offers
    from autoscaler.reporting.offers import Wanted

    show_offers(config, Wanted(gpu=gpu, gpus=gpus, cpus=cpus, memory_gb=memory), as_json=as_json)


@app.command()
def doctor(
    config: ConfigPath,
    policy: Annotated[
        bool, typer.Option("--policy", help="Print the minimal cloud permissions instead of checking.")
    ] = False,
    cloud: Annotated[str | None, typer.Option(help="Check only this entry under `clouds`.")] = None,
    as_json: Json = False,
) -> None:
    """Check ClearML and the clouds, without launching a VM."""
    from autoscaler.cli.doctor import run_doctor

    run_doctor(config, policy=policy, cloud=cloud, as_json=as_json)


@app.command()
def run(
    config: ConfigPath,
    watch: Annotated[bool, typer.Option("--watch", help="Reload the config when its file changes.")] = False,
) -> None:
    """Run the autoscaler. Stopping it leaves the VMs working."""
    from autoscaler.cli.run import run_service

    run_service(config, watch=watch)


@app.command()
def plan(
    config: ConfigPath,
    offline: Annotated[
        bool, typer.Option("--offline", help="Plan for an empty fleet, with no network or credentials.")
    ] = False,
    demand: Annotated[
        list[str] | None, typer.Option(metavar="QUEUE=N", help="Suppose that N tasks wait in QUEUE. Repeatable.")
    ] = None,
    saved_status: Annotated[
        Path | None,
        typer.Option("--status", metavar="FILE", help="Plan offline, for the fleet that `status --json` saved."),
    ] = None,
    prices: PriceFile = None,
    against: Annotated[
        Path | None, typer.Option(metavar="OLD", help="Also show what has changed since this config.")
    ] = None,
    max_hourly_cost: Annotated[
        float | None, typer.Option(metavar="X", help="Exit 1 if the worst-case cost is above X or unknown.")
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown for a pull-request comment.")] = False,
    as_json: Json = False,
) -> None:
    """Show what `run` would do now, and change nothing."""
    from autoscaler.cli.plan.command import PlanOptions, show_plan

    show_plan(
        PlanOptions(
            config=config,
            offline=offline,
            demand=demand or [],
            saved_status=saved_status,
            prices=prices,
            against=against,
            max_hourly_cost=max_hourly_cost,
            markdown=markdown,
            as_json=as_json,
        )
    )


@app.command()
def simulate(
    config: ConfigPath,
    trace: Annotated[
        Path | None, typer.Option(metavar="CSV", help="Replay this file of submit_s,duration_s,queue.")
    ] = None,
    history: Annotated[
        str | None, typer.Option(metavar="PERIOD", help="Replay your ClearML tasks of this period, such as 14d.")
    ] = None,
    boot: Annotated[str, typer.Option(metavar="DURATION", help="The time that a VM takes to boot.")] = "180s",
    start: Annotated[str, typer.Option(metavar="DURATION", help="The time that a stopped VM takes to start.")] = "45s",
    prices: PriceFile = None,
    sweep: Annotated[
        list[str] | None,
        typer.Option(metavar="[POOL.]KEY=A,B", help="Compare values, as in idle_timeout=1m,5m,15m. Repeatable."),
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a report with charts.")] = None,
    save_trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With --history: save the jobs for --trace.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Replay jobs against the config, to see waits and cost."""
    from autoscaler.cli.simulate.command import run_simulation
    from autoscaler.cli.simulate.options import SimulateOptions

    run_simulation(
        SimulateOptions(
            config=config,
            trace=trace,
            history=history,
            boot=boot,
            start=start,
            prices=prices,
            sweeps=sweep or [],
            html=html,
            save_trace=save_trace,
            as_json=as_json,
        )
    )


@app.command()
def probe(
    config: Annotated[Path | None, typer.Argument(metavar="[CONFIG]", help="The config file.")] = None,
    here: Annotated[bool, typer.Option("--here", help="Measure from this machine. Needs no config or key.")] = False,
    url: Annotated[
        list[str] | None,
        typer.Option("--url", metavar="URL", help="With --here: the API server. Repeat it to add targets."),
    ] = None,
    pool: Annotated[str | None, typer.Option(help="Probe only this pool.")] = None,
    count: Annotated[int | None, typer.Option(min=1, max=100, help="The number of VMs per pool.  [default: 1]")] = None,
    idle: Annotated[
        str, typer.Option(metavar="SECONDS", help="Also test a connection left idle this long.", show_default=False)
    ] = "0",
    sdk: Annotated[bool, typer.Option("--sdk", help="Also time the real SDK's Task.init and connect.")] = False,
    task: Annotated[
        bool, typer.Option("--task", help="Also run a tiny task on each VM, and report every step.")
    ] = False,
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="With --here --sdk: the Python that has the SDK.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="CODE", help="Report this finding as a note only. Repeatable.")
    ] = None,
    baseline: Annotated[
        Path | None,
        typer.Option(metavar="FILE", readable=False, help="Compare with this file; exit 1 on a regression."),
    ] = None,
    save_baseline: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the result as a baseline.")] = None,
    export: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the probe as one Python file, to run anywhere.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure ClearML's latency or try a task on new VMs."""
    from autoscaler.cli.probe.command import ProbeOptions, run_probe

    run_probe(
        ProbeOptions(
            config=config,
            here=here,
            export=export,
            urls=url or [],
            pool=pool,
            count=count,
            idle=idle,
            sdk=sdk,
            task=task,
            python=python,
            ignore=ignore or [],
            baseline=baseline,
            save_baseline=save_baseline,
            as_json=as_json,
        )
    )


@app.command()
def render(
    config: ConfigPath,
    pool: Annotated[str, typer.Option(help="The pool.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write to.")],
    cloud: Annotated[str | None, typer.Option(help="Use the pool's first machine on this cloud.")] = None,
) -> None:
    """Write a VM's boot files, with secrets masked."""
    from autoscaler.cli.render import render_boot

    render_boot(config, pool, cloud, out)


@app.command("image-script")
def image_script(
    config: ConfigPath,
    pool: Annotated[str, typer.Option(help="The pool.")],
    cloud: Annotated[str | None, typer.Option(help="Use the pool's first machine on this cloud.")] = None,
) -> None:
    """Print a script that prepares a disk image, as for Packer."""
    from autoscaler.cli.image_script import print_image_script

    print_image_script(config, pool, cloud)


@app.command()
def status(config: ConfigPath, as_json: Json = False) -> None:
    """Show the controller, the queues and every VM."""
    from autoscaler.cli.status import show_status

    show_status(config, as_json=as_json)


@app.command()
def why(
    config: ConfigPath,
    target: Annotated[str, typer.Argument(metavar="TASK_OR_QUEUE", help="A queue, or a task's id, address or name.")],
    as_json: Json = False,
) -> None:
    """Explain why a task waits, and for how much longer."""
    from autoscaler.cli.why import show_why

    show_why(config, target, as_json=as_json)


@app.command()
def cost(
    config: ConfigPath,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Group by pool (the default), day, user or project. Repeatable."),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="DAY", help="The first day, such as 2027-01-31 or 7d. The default is the 1st of the month."
        ),
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="DAY", help="The last day to count.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the rows as CSV.")] = False,
    as_json: Json = False,
) -> None:
    """Estimate what the VMs have cost."""
    from autoscaler.cli.cost import show_cost

    show_cost(config, by=by or [], since=since, until=until, as_csv=as_csv, as_json=as_json)


@app.command()
def logs(
    config: ConfigPath,
    vm: Annotated[str, typer.Argument(metavar="VM", help="A VM's id or worker id.")],
    agent: Annotated[bool, typer.Option("--agent", help="Show the output of clearml-agent instead.")] = False,
    supervisor: Annotated[bool, typer.Option("--supervisor", help="Show the supervisor's log instead.")] = False,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing new lines.")] = False,
) -> None:
    """Show one of a VM's logs, even after the VM is gone."""
    if agent and supervisor:
        raise typer.BadParameter("give either --agent or --supervisor")
    from autoscaler.cli.boot_log import show_log
    from autoscaler.store.records import LogKind

    show_log(config, vm, LogKind.AGENT if agent else LogKind.SUPERVISOR if supervisor else LogKind.BOOT, follow=follow)


@app.command()
def drain(
    config: ConfigPath,
    target: Annotated[
        str | None, typer.Argument(metavar="VM_OR_POOL", help="A VM's id or worker id, or a pool's name.")
    ] = None,
    idle: Annotated[bool, typer.Option("--idle", help="Remove only idle VMs, of one pool or of all.")] = False,
) -> None:
    """Remove a VM, or a pool's current VMs, after their tasks."""
    from autoscaler.cli.steer import ask_drain, ask_end_idle

    if idle:
        ask_end_idle(config, target)
    elif target is None:
        raise typer.BadParameter("name a VM or a pool, or give --idle")
    else:
        ask_drain(config, target)


@app.command()
def pause(config: ConfigPath, pool: PoolOrAll = None) -> None:
    """Launch no VMs for a pool until `resume`."""
    from autoscaler.cli.steer import ask_pause

    ask_pause(config, pool)


@app.command()
def down(
    config: ConfigPath,
    force: Annotated[bool, typer.Option("--force", help="Kill running tasks instead of waiting.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before --force.")] = False,
    timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Stop waiting after this long, with exit status 1.")
    ] = None,
) -> None:
    """Drain and remove every VM, and launch none until `resume`."""
    from autoscaler.cli.down import take_down

    take_down(config, force=force, confirmed=yes, timeout=timeout)


@app.command()
def resume(config: ConfigPath, pool: PoolOrAll = None) -> None:
    """Launch VMs again after `pause` or `down`."""
    from autoscaler.cli.steer import ask_resume

    ask_resume(config, pool)


@app.command("import")
def import_(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The aws_autoscaler.yaml.", show_default=False)],
) -> None:
    """Convert the config of ClearML's AWS autoscaler."""
    from autoscaler.cli.importing import import_file

    import_file(file)


@app.command()
def schema() -> None:
    """Print the config's JSON Schema, for editors."""
    from autoscaler.cli.schema import print_schema

    print_schema()


@app.command()
def sandbox(
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port on 127.0.0.1; 0 picks a free one.")] = 8008,
) -> None:
    """Serve an in-memory ClearML-compatible API, for trials."""
    from autoscaler.cli.sandbox import serve_sandbox

    serve_sandbox(port)


def main() -> None:
    # Importing a cloud SDK creates millions of long-lived objects. By default, GC takes 40% of the import time.
    gc.set_threshold(50_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name may have characters that the locale cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="autoscaler")
    except Failure as failure:
        print(harmless(str(failure)), file=sys.stderr)
        sys.exit(failure.status)
