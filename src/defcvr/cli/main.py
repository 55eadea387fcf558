"""The `defcvr` command: picks a subcommand, hands its arguments to Hydra, and shortens errors."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from defcvr import __version__
from defcvr.cli import process
from defcvr.errors import DefcvrError, suggest
from defcvr.experiments.fork_server import start_fork_server
from defcvr.terminal import one_line, say

COMMANDS = {
    "train": "Train a method and score it; with -m or grid=, run a sweep as few fused fits",
    "compare": "Run a study: tune methods alike, test them over seeds, write tables and figures",
    "stream": "Learn from a log step by step, or continue a stored stream on a newer export",
    "report": "Rebuild the tables and figures of a sweep or study folder",
    "predict": "Score a file with a stored model",
    "audit": "Show how much the delay misleads a click log, and what is wrong with it",
    "backtest": "Replay a click log to see whether correcting the delay pays",
    "forecast": "Estimate the conversions still to come from clicks already made",
    "abtest": "Compare the arms of an A/B test: which convert more, and which only sooner",
    "monitor": "Check a stored model against a newer log, and raise alerts",
    "explain": "Show what a stored model has learned about the features and the delay",
    "export": "Write a model as ONNX, or a method's row weights as a table",
    "simulate": "Write a synthetic click log to try the other commands on",
    "dashboard": "Save a dashboard for sweeps to a W&B project",
}
_USAGE = """\
defcvr: conversion rates that stay right under selection bias and delayed feedback.

usage: defcvr COMMAND [--config job.yaml] [key=value ...]

{commands}

examples:
  defcvr train method=ipsdef dataset=coat
  defcvr train dataset=log dataset.path=clicks.csv dataset.click_time=clicked_at \\
      dataset.conversion_time=bought_at 'dataset.categorical=[campaign,device]'
  defcvr predict model=RUN/model input=new.csv output=scored.csv

`defcvr COMMAND --help` lists a command's settings. DEFCVR_DEBUG=1 shows tracebacks."""


def main(arguments: Sequence[str] | None = None) -> None:
    owns_process = arguments is None
    if owns_process:
        process.prepare()
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        listing = "\n".join(f"  {name:<10} {text}" for name, text in COMMANDS.items())
        say(*_USAGE.format(commands=listing).splitlines())
        return
    if arguments[0] == "--version":
        say(__version__)
        return
    from defcvr.cli.interruption import exit_on_signal

    with exit_on_signal(), _explained():
        # Settings without a command mean `train`; Lightning relaunches DDP ranks in this form.
        bare = "=" in arguments[0] or arguments[0].startswith("-")
        command = "train" if bare else arguments.pop(0)
        if command not in COMMANDS:
            raise DefcvrError(f"There is no command '{command}'. {suggest(command, COMMANDS)}")
        _run(command, arguments, owns_process)


@contextmanager
def _explained() -> Iterator[None]:
    """Exits with a short message on an error that the user can mend."""
    try:
        yield
    except BrokenPipeError:  # As under `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except Exception as error:
        if os.environ.get("DEFCVR_DEBUG") or (message := _explain(error)) is None:
            raise
        sys.exit(f"defcvr: error: {one_line(message)}")


def _run(command: str, arguments: list[str], owns_process: bool) -> None:
    if _starts_workers(command, arguments):  # Their imports take longer than all that follows.
        start_fork_server()
    from defcvr.cli.agents import as_overrides
    from defcvr.cli.arguments import config_folders, for_hydra, linked_folders
    from defcvr.cli.job_file import with_job_file

    arguments = for_hydra(command, with_job_file(command, as_overrides(arguments)))
    if {"-h", "--help"} & set(arguments):
        from defcvr.cli import help

        arguments.append(help.template(command, COMMANDS[command], config_folders(arguments)))
    import hydra

    from defcvr.cli import commands, configs
    from defcvr.config.presets import CONF
    from defcvr.system import progress
    from defcvr.system.files import link_target

    for link in linked_folders(arguments):  # Hydra cannot make a folder through a link.
        link_target(link).mkdir(parents=True, exist_ok=True)
    configs.register_schemas()
    progress.enable()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises errors, and prints none itself.
    sys.argv[1:] = arguments

    def task(config: Any) -> Any:
        composed = configs.CommandConfig(config)
        if owns_process and "--multirun" not in arguments and composed.is_built_in:
            process.skip_unused_imports()
        return getattr(commands, command)(composed)

    # Hydra would print the whole command line above a single job's error.
    explained = task if "--multirun" in arguments else _explained()(task)
    hydra.main(str(CONF), command, version_base="1.3")(explained)()


def _starts_workers(command: str, arguments: list[str]) -> bool:
    """As far as the command line shows. A sweep that a job file asks for starts them later."""
    if {"-h", "--help", "study=streaming"} & set(arguments):
        return False
    is_sweep = any(each in ("-m", "--multirun") or each.startswith("grid=") for each in arguments)
    return command == "compare" or (command == "train" and is_sweep)


def _explain(error: Exception) -> str | None:
    """A short message for an error that the user can mend; None for a fault of ours."""
    from defcvr.config import composition

    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, DefcvrError):
            return str(cause)
        cause = cause.__cause__
    if isinstance(error, composition.CONFIG_ERRORS):
        return composition.explain(error)
    if isinstance(error, OSError):
        place = f"{error.filename}: " if error.filename else ""
        return f"{place}{error.strerror or error}. Check the path, its permissions and free space."
    return None
