"""The `defcvr` command: picks a subcommand, hands its arguments to Hydra, and shortens errors."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from defcvr import __version__
from defcvr.cli import process
from defcvr.errors import DefcvrError, suggest

COMMANDS = {
    "train": "Train a method and score it; with -m or grid=, run a sweep as few fused fits",
    "compare": "Run a study: tune methods alike, test them over seeds, write tables and figures",
    "report": "Rebuild the tables and figures of a sweep or study folder",
    "predict": "Score a file with a stored model",
    "audit": "Show how much the delay misleads a click log, and what is wrong with it",
    "backtest": "Replay a click log to see whether correcting the delay pays",
    "forecast": "Estimate the conversions still to come from clicks already made",
    "export": "Write a model as ONNX, or a method's row weights as a table",
    "simulate": "Write a synthetic click log to try the other commands on",
    "dashboard": "Save a dashboard for sweeps to a W&B project",
}
_USAGE = """\
defcvr: conversion rates that stay right under selection bias and delayed feedback.

usage: defcvr COMMAND [key=value ...]

{commands}

examples:
  defcvr train method=ipsdef dataset=coat
  defcvr train dataset=log dataset.path=clicks.csv dataset.click_time=clicked_at \\
      dataset.conversion_time=bought_at 'dataset.categorical=[campaign,device]'
  defcvr predict model=RUN/model input=new.csv output=scored.csv

`defcvr COMMAND --help` lists a command's settings. DEFCVR_DEBUG=1 shows tracebacks."""


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        process.prepare(sys.argv[1:])
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        print(_USAGE.format(commands="\n".join(f"  {n:<10} {t}" for n, t in COMMANDS.items())))
        return
    if arguments[0] == "--version":
        print(__version__)
        return
    from defcvr.cli.interruption import exit_on_signal

    with exit_on_signal(), _explained():
        # Settings without a command mean `train`; Lightning relaunches DDP ranks in this form.
        bare = "=" in arguments[0] or arguments[0].startswith("-")
        command = "train" if bare else arguments.pop(0)
        if command not in COMMANDS:
            raise DefcvrError(f"There is no command '{command}'. {suggest(command, COMMANDS)}")
        _run(command, arguments)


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
        sys.exit(f"defcvr: error: {message}")


def _run(command: str, arguments: list[str]) -> None:
    from defcvr.cli.arguments import for_hydra, linked_folders

    arguments = for_hydra(command, arguments)
    if {"-h", "--help"} & set(arguments):
        from defcvr.cli import help

        arguments.append(help.override(command, COMMANDS[command], arguments))
    elif command == "compare" or "--multirun" in arguments:
        from defcvr.experiments.workers import warm_up

        warm_up()
    import hydra

    from defcvr.cli import commands, schemas
    from defcvr.config.presets import CONF
    from defcvr.system import progress
    from defcvr.system.files import link_target

    for link in linked_folders(arguments):  # Hydra cannot make a folder through a link.
        link_target(link).mkdir(parents=True, exist_ok=True)
    schemas.register()
    progress.enable()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises errors, and prints none itself.
    sys.argv[1:] = arguments
    task = getattr(commands, command)
    if "--multirun" not in arguments:  # Hydra would print the whole command line above the error.
        task = _explained()(task)
    hydra.main(str(CONF), command, version_base="1.3")(task)()


def _explain(error: BaseException) -> str | None:
    """A short message for an error that the user can mend; None for a fault of ours."""
    from hydra.errors import HydraException, MissingConfigException
    from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, DefcvrError):
            return str(cause)
        cause = cause.__cause__
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        return f"There is no {group} '{name}'. {suggest(name, error.options)}"
    if isinstance(error, MissingMandatoryValue):
        return f"This command needs {error.full_key}=..."
    if isinstance(error, HydraException | OmegaConfBaseException):
        if found := re.match(r"Could not override '(.+?)'", str(error)):
            return f"There is no setting '{found[1]}' here. Add --help to list the settings."
        if found := re.match(r"(?s)In '.*full_key: (dataset\.\S+)", str(error)):
            return (
                f"This study or preset sets {found[1]}, which this dataset does not have. Choose "
                "the other kind of data: ratings (synthetic, coat, yahoo) or a click log (log, "
                "criteo, synthetic_log)."
            )
        if found := re.match(r"Ambiguous value for argument '(.+)'", str(error)):
            return f"{found[1]} holds several values. Add -m to sweep over them, or write [a,b]."
        lines = [str(part).splitlines()[0] for part in (error, error.__cause__) if str(part or "")]
        return ": ".join(dict.fromkeys(line.rstrip(".") for line in lines)) + "."
    if isinstance(error, OSError):
        place = f"{error.filename}: " if error.filename else ""
        return f"{place}{error.strerror or error}. Check the path, its permissions and free space."
    return None
