"""Logging to Weights & Biases, which is imported only once something is logged or checked."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from defcvr.config.settings import Settings, dotted, one_of
from defcvr.errors import DefcvrError
from defcvr.reports.records import Record

if TYPE_CHECKING:
    from defcvr.reports.report import Report

# The jobs of a sweep train together, so the machine's load and the console's output would also
# describe other jobs. Neither they nor the environment are collected, which keeps runs cheap.
_LEAN: dict[str, Any] = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "silent": True,
    "symlink": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}
_NO_UPLOAD = ("offline", "dryrun", "disabled")
_UPLOAD_SECONDS = 120
"""Without a limit, a lost connection would stop a sweep for good."""


@dataclass
class WandbSettings(Settings):
    """Where runs go. Offline runs stay in their job's folder until `wandb sync` uploads them."""

    prefix: ClassVar[str] = "logger."

    project: str = "defcvr"
    entity: str | None = None
    mode: Annotated[str, one_of("online", "offline")] = "online"
    tags: list[str] = field(default_factory=list)


def check(settings: WandbSettings) -> None:
    """Fails now if logging would fail after training. It neither prompts nor asks the service."""
    wandb = _library(settings)
    with _short_errors():
        _run_settings(wandb, settings)
        if _mode(settings) == "online":
            require_login(
                wandb, "Run `wandb login`, set WANDB_API_KEY, or add logger.mode=offline."
            )


def require_login(wandb: Any, remedy: str) -> None:
    if wandb.run is None and not wandb.login(prompt=False, verify=False):
        raise DefcvrError(f"You are not logged in to W&B. {remedy}")


def start_job(
    settings: WandbSettings,
    folder: Path,
    record: Record,
    config: Mapping[str, Any],
    group: str | None = None,
) -> Any:
    """Starts a job's run in `folder/wandb`, for its curves to be logged to while it trains.

    Args:
        record: The job's, as far as it is known before training.
        config: The job's whole configuration, in plain values that may be nested.
        group: The sweep's name.
    """
    if group:  # WANDB_RUN_ID, which a W&B agent also sets, cannot name each of several runs.
        with _short_errors():
            _library(settings).setup().settings.run_id = None
    name = f"{record.method}-seed{record.seed}-{folder.name}"
    run = _start(settings, folder, name, "train", group, _flat(config) | _config_of(record))
    run.define_metric("epoch", hidden=True)
    run.define_metric("*", step_metric="epoch")
    return run


def finish_job(run: Any, record: Record) -> None:
    """Adds the defaults that were filled in, and the kept epoch's scores in place of the last's."""
    with _short_errors():
        run.config.update(_config_of(record), allow_val_change=True)
        run.summary.update({"error": record.error} if record.error else record.metrics)
        run.finish(exit_code=int(bool(record.error)))


def _config_of(record: Record) -> dict[str, Any]:
    settings = _flat(record.protocol | record.condition | record.settings)
    return settings | {"method": record.method, "seed": record.seed}


def log_study(
    settings: WandbSettings, report: "Report", folder: Path, group: str | None = None
) -> str | None:
    """Logs a report's tables and figures as one run, and returns its address if it is online."""
    study = report.study
    config = _flat({"study": study.name, "select": study.select})
    group = group or folder.resolve().name
    with (
        _short_errors(),
        _start(settings, folder, study.name or "study", "study", group, config) as run,
    ):
        import wandb

        def table(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> Any:
            data = [[_plain(value) for value in row] for row in rows]
            return wandb.Table(list(columns), data, allow_mixed_types=True)

        content = {"study/results": table(report.results.columns, report.results.rows)}
        for number, scores in enumerate(report.tables, 1):
            key = "study/table" if number == 1 else f"study/table_{number}"
            content[key] = table(scores.columns, scores.cells())
        for path in report.figures:
            content[f"study/{path.stem}"] = wandb.Image(str(path))
        run.log(content)
        return run.url if _mode(settings) == "online" else None


def _mode(settings: WandbSettings) -> str:
    """`WANDB_MODE` may forbid uploads, as on clusters, but never allows them."""
    outside = os.environ.get("WANDB_MODE", "")
    return outside if outside in _NO_UPLOAD else settings.mode


def _library(settings: WandbSettings) -> Any:
    if _mode(settings) != "online":
        # Even an offline run would send crash reports and telemetry.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    return import_module("wandb")


@contextmanager
def _short_errors() -> Iterator[None]:
    import wandb

    try:
        yield
    except wandb.Error as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise DefcvrError(
            f"W&B failed: {reason}. Check the logger's settings and your login; "
            "logger.mode=offline needs no connection."
        ) from error


def _run_settings(wandb: Any, settings: WandbSettings) -> Any:
    if not all(0 < len(tag) <= 64 for tag in settings.tags):
        raise DefcvrError("logger.tags is not valid: each tag needs 1 to 64 characters.")
    given = {"project": settings.project, "entity": settings.entity, "run_tags": settings.tags}
    # What is not given is left to W&B's own settings, such as WANDB_ENTITY.
    given = {name: value for name, value in given.items() if value}
    return wandb.Settings(mode=_mode(settings), finish_timeout=_UPLOAD_SECONDS, **given, **_LEAN)


def _start(
    settings: WandbSettings,
    folder: Path,
    name: str,
    job_type: str,
    group: str | None,
    config: dict[str, Any],
) -> Any:
    check(settings)
    folder.mkdir(parents=True, exist_ok=True)
    wandb = _library(settings)
    with _short_errors():
        return wandb.init(
            dir=folder,
            name=name,
            job_type=job_type,
            group=group,
            config=config,
            reinit="create_new",
            settings=_run_settings(wandb, settings),
        )


def _flat(values: Mapping[str, Any]) -> dict[str, Any]:
    """Keys such as `backbone/dim`. W&B's panels would read a dot as a step into a nested value."""
    return {key.replace(".", "/"): _plain(value) for key, value in dotted(values).items()}


def _plain(value: Any) -> Any:
    """A value that panels can sort and group by."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    return value if value is None or isinstance(value, int | str) else str(value)
