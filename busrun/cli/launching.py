"""Commands that start processes."""

import dataclasses
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from busrun.cli.common import Words, bus_option, json_option, open_bus, print_snapshots, tell, timeout_option
from busrun.cli.completion import complete_workers
from busrun.garbage import collection_paused
from busrun.notices import say
from busrun.protocol.errors import UsageError
from busrun.protocol.names import check_name, unknown
from busrun.protocol.settings import Resume, parse_assignment
from busrun.transport.directory import RUNS, BusDirectory, BusLocation, choose_bus, locate

if TYPE_CHECKING:
    from busrun.console.progress import LineView
    from busrun.launch.plan import WorkerPlan


bind_option = click.option("--bind", metavar="HOST:PORT", help="Where to listen.  [default: loopback, a free port]")
alert_option = click.option(
    "--alert",
    metavar="URL",
    help="An Apprise URL that hears of ends, failures, stalls and recoveries.  [env: BUSRUN_ALERT]",
)
set_option = click.option(
    "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Override a key of the config."
)
resume_option = click.option("--resume", is_flag=True, help="Continue the run even if it was edited or had ended.")
fresh_option = click.option("--fresh", is_flag=True, help="Start over, and keep the old run aside.")


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.argument("arguments", metavar="[-- ARGS]", nargs=-1)
@click.option("--name", help="Use the bus runs/NAME.  [default: after FILE]")
@click.option("--ranks", type=click.IntRange(1, 1024), help="Start the script as this many ranks, through torchrun.")
@click.option("--restarts", type=click.IntRange(min=0), help="Start a script that has failed again, this many times.")
@set_option
@resume_option
@fresh_option
@bind_option
@alert_option
@bus_option
@json_option
def run(
    file: Path,
    arguments: Words,
    name: str | None,
    ranks: int | None,
    restarts: int | None,
    assignments: Words,
    resume: bool,
    fresh: bool,
    bind: str | None,
    alert: str | None,
    bus: str | None,
    as_json: bool,
) -> None:
    """Run a config's workers, or a script, with a coordinator.

    \b
    Examples:
      busrun run configs/quickstart.toml --set settings.width=96
      busrun run train.py --ranks 4 -- --lr 0.01
    """
    with collection_paused():
        from busrun.launch.supervisor import Supervisor

    mode, plans = resume_mode(resume, fresh), _plan(file, arguments, assignments)
    if file.suffix == ".py":
        plans = [dataclasses.replace(plans[0], ranks=ranks, restarts=restarts or 0)]
    elif ranks or restarts is not None:
        key, value = ("ranks", ranks) if ranks else ("restarts", restarts)
        raise UsageError(f"--{key} is for a script. For a config, write --set workers.{plans[0].name}.{key}={value}.")
    own = RUNS / (check_name(name, "run") if name is not None else file.stem)
    location = locate(bus or own)
    if (invited := location.invited_worker()) and plans[0].script and "BUSRUN_NAME" not in os.environ:
        plans = [dataclasses.replace(plans[0], name=invited)]
    if bus and name:
        say(f"--name has no effect, since --bus or $BUSRUN_BUS names the bus {bus}.")
    logs = location.directory or BusDirectory(own.absolute())
    supervisor = Supervisor(location, logs, shows_all_output=file.suffix == ".py")
    sys.exit(supervisor.run(plans, lambda: _view(_greeting(location, logs, plans), as_json), bind, mode, alert))


@click.command()
@click.argument("source", shell_complete=complete_workers)
@click.argument("name")
@click.argument("assignments", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("--at", metavar="STEP", help="The step or label to fork at.  [default: now]")
@click.option("--detach", is_flag=True, help="Return once it runs, and leave it running.")
@bus_option
@timeout_option
@json_option
def fork(
    source: str,
    name: str,
    assignments: Words,
    at: str | None,
    detach: bool,
    bus: str | None,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Start a new trainer here, from another's state and history.

    It runs the source's script again, and keeps the files which that replaces. The same command continues a fork that
    was stopped.

    Example: busrun fork trainer gentle lr=1e-4 --at 2000
    """
    from busrun.client.forking import start_fork
    from busrun.client.session import Deadline
    from busrun.launch.forking import prepare_fork
    from busrun.launch.supervisor import Supervisor
    from busrun.protocol.arguments import parse_fork

    request = parse_fork(source=source, name=name, at=at, values=dict(map(parse_assignment, assignments)))
    location = choose_bus(bus)
    if detach:
        print_snapshots(start_fork(location, request, Deadline(timeout), tell), as_json)
        return
    plan = prepare_fork(location, request)
    assert location.directory
    greeting = _greeting(location, location.directory, [plan])
    supervisor = Supervisor(location, location.directory, shows_all_output=True)
    sys.exit(supervisor.run([plan], lambda: _view(greeting, as_json), None, "auto"))


@click.command()
@bind_option
@alert_option
@bus_option
def coordinator(bind: str | None, alert: str | None, bus: str | None) -> None:
    """Run a coordinator alone, by default on runs/default.

    Example: busrun coordinator --bind 0.0.0.0:5555
    """
    from busrun.coordinator.alert_url import sender_for
    from busrun.coordinator.server import DEFAULT_BIND, Coordinator, tune_process

    directory = locate(bus or RUNS / "default").directory
    if directory is None:
        raise UsageError(f"{bus} is a file, and a coordinator needs a bus directory.")
    server = Coordinator(directory, bind or DEFAULT_BIND, sender_for(alert))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: server.stop())
    tune_process()
    greeting = f"Listening on {server.address}. Workers join with BUSRUN_BUS={shlex.quote(str(directory.path))}"
    server.serve(ready=lambda: click.echo(greeting, err=True))


@click.command()
@click.argument("config", type=click.Path(path_type=Path))
@click.argument("name")
@set_option
@resume_option
@fresh_option
@bus_option
def worker(config: Path, name: str, assignments: Words, resume: bool, fresh: bool, bus: str | None) -> None:
    """Run one of a config's workers on a running bus.

    Example: busrun worker configs/quickstart.toml evaluator
    """
    from busrun.launch.config import load_config
    from busrun.launch.plan import plan_worker

    mode, loaded = resume_mode(resume, fresh), load_config(config, assignments)
    if name not in loaded.names():
        raise UsageError(f"{config}: {unknown('worker', name, loaded.names())}")
    plan, location = plan_worker(config, loaded, name, os.environ), choose_bus(bus)
    open_bus(str(location)).close()
    # The worker takes this process over, so that signals and the exit code need no passing on.
    os.execve(plan.command_line[0], plan.command_line, plan.environment(os.environ, str(location), mode, token=None))


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.argument("arguments", metavar="[-- ARGS]", nargs=-1)
@click.option("--ranks", type=click.IntRange(1, 1024), help="Start the script as this many ranks, through torchrun.")
@click.option("--worker", "only", metavar="NAME", help="Check only this trainer of the config.")
@set_option
@click.option("--epochs", type=click.IntRange(min=4), default=4, show_default=True, help="Run this many epochs.")
@click.option(
    "--epoch-steps", type=click.IntRange(min=2), default=5, show_default=True, help="Cut epochs to this length."
)
@click.option("--whole-epochs", is_flag=True, help="Do not cut epochs.")
@click.option("--to-the-end", is_flag=True, help="Also run the code after the block, and compare what it prints.")
@click.option("--unguarded", is_flag=True, help="Run even where the system cannot keep the script from your files.")
@click.option("--bus", hidden=True, expose_value=False)
@json_option
def verify(
    file: Path,
    arguments: Words,
    ranks: int | None,
    only: str | None,
    assignments: Words,
    epochs: int,
    epoch_steps: int,
    whole_epochs: bool,
    to_the_end: bool,
    unguarded: bool,
    as_json: bool,
) -> None:
    """Check that a script, or each trainer of a config, resumes exactly.

    Runs it for four short epochs, starts it again from three points on the way, and compares all that the loop
    carries after every step. Your files stay as they are. Exits with 0 if the runs match, and 1 if not.

    \b
    Examples:
      busrun verify train.py --ranks 2 -- --batch-size 32
      busrun verify config.toml --set settings.width=16
    """
    from busrun.console.json_lines import json_line
    from busrun.launch.verify import Extent
    from busrun.launch.verify import verify as verify_worker

    all_match = True
    for plan in (plans := _trainers(file, _plan(file, arguments, assignments), ranks, only)):
        verdict = verify_worker(plan, Extent(epochs, epoch_steps, whole_epochs, to_the_end), not unguarded)
        text = f"{plan.name}: {verdict.report()}" if len(plans) > 1 else verdict.report()
        click.echo(json_line({"worker": plan.name, **dataclasses.asdict(verdict)}) if as_json else text)
        all_match &= verdict.matches
    sys.exit(0 if all_match else 1)


def _trainers(file: Path, plans: "list[WorkerPlan]", ranks: int | None, only: str | None) -> "list[WorkerPlan]":
    if plans[0].script:
        if only:
            raise UsageError("--worker is for a config.")
        return [dataclasses.replace(plans[0], ranks=ranks)]
    # A federation has no job or script, and no loop of the user's.
    trainers = {plan.name: plan for plan in plans if plan.role == "trainer" and plan.note.config}
    if not trainers:
        raise UsageError(f"{file} has no trainer, so there is nothing to verify.")
    if only is not None and only not in trainers:
        raise UsageError(f"{file}: {unknown('trainer', only, trainers)}")
    if ranks:
        name = only or next(iter(trainers))
        raise UsageError(f"--ranks is for a script. For a config, write --set workers.{name}.ranks={ranks}.")
    return [trainers[only]] if only else list(trainers.values())


def resume_mode(resume: bool, fresh: bool) -> Resume | None:
    if resume and fresh:
        raise UsageError("--resume continues the run and --fresh starts over. Give one of them.")
    return "always" if resume else "never" if fresh else None


def _plan(file: Path, arguments: Words, assignments: Words) -> "list[WorkerPlan]":
    from busrun.launch.plan import plan_script, plan_worker

    if file.suffix == ".py":
        if assignments:
            raise UsageError(
                "--set is for a config. A script's arguments follow --, as in: busrun run train.py -- --lr 0.1"
            )
        return [plan_script(file, arguments, os.environ)]
    if file.suffix.lower() != ".toml":
        raise UsageError(f"{file} is neither a config (.toml) nor a script (.py).")
    if arguments:
        raise UsageError(
            f"a config takes no arguments, such as {arguments[0]!r}. Change its keys with --set KEY=VALUE."
        )
    from busrun.launch.config import load_config

    config = load_config(file, assignments)
    return [plan_worker(file, config, name, os.environ) for name in config.names()]


def _view(greeting: str, as_json: bool) -> "LineView":
    from busrun.console.progress import LineView

    if as_json or not sys.stdout.isatty():
        return LineView(greeting, as_json)
    from busrun.console.live_table import LiveView

    return LiveView(greeting)


def _greeting(location: BusLocation, logs: BusDirectory, plans: "list[WorkerPlan]") -> str:
    from busrun.console.text import near

    def short(path: str | Path) -> str:
        return shlex.quote(near(path))

    executable = Path(sys.executable).with_name("busrun")
    program = short(executable) if executable.exists() else f"{short(sys.executable)} -m busrun"
    program = "busrun" if shutil.which("busrun") == str(executable) else program
    trainer = next((plan.name for plan in plans if plan.role == "trainer"), plans[0].name)
    hints: tuple[str, ...] = (
        "monitor",
        "status",
        f"interrupt {trainer}",
        f"step {trainer} -n 10",
        f"resume {trainer}",
        f"terminate {trainer}",
    )
    if location.invited_worker():
        hints = hints[:2]
    return "\n".join(
        [
            f"The workers' output is in {short(logs.logs)}. From a second terminal in this directory, try:",
            *(f"  {program} {hint} --bus {short(str(location))}" for hint in hints),
            "Ctrl-C writes a checkpoint and stops. The same command then continues from there.",
            "",
        ]
    )


COMMANDS = (run, fork, coordinator, worker, verify)
