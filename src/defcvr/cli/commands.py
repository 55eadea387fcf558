"""One function for each command. Each imports what it needs, so that none waits for the others."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from defcvr.analyses.result import PAGE, AnalysisResult
from defcvr.cli import configs, schemas
from defcvr.cli.arguments import config_folders
from defcvr.config import presets
from defcvr.config.recipe import PARTS
from defcvr.data.dataset import Loader, Source
from defcvr.data.io.writing import writing
from defcvr.data.logs import ClickSource, SyntheticLogSource
from defcvr.data.pipeline.notes import describe
from defcvr.errors import DefcvrError
from defcvr.experiments.inputs import inputs_of
from defcvr.reports import tracking
from defcvr.reports.escape import one_line
from defcvr.reports.tables import ReportTable
from defcvr.system.files import link_target, write_texts
from defcvr.system.folders import OutputFolder

if TYPE_CHECKING:
    from defcvr.serving.predictor import Predictor

_SHOWN = (
    "test/",
    "val/log_loss",
    "train/mislabel_ratio",
    "train/deadline",
    "train/fsiw_",
    "train/ips_",
    "train/epochs",
    "time/",
)


def _values(config: DictConfig) -> dict[str, Any]:
    return schemas.plain(config, HydraConfig.get().runtime.choices)


def _folder() -> Path:
    return Path(HydraConfig.get().runtime.output_dir)


def _say(*lines: str) -> None:
    for line in lines:
        print(one_line(line), flush=True)


def train(config: DictConfig) -> float:
    """Returns the validation log loss, for sweepers that optimise it."""
    hydra = HydraConfig.get()
    group = Path(hydra.sweep.dir).name if hydra.mode == RunMode.MULTIRUN else None
    job = schemas.job_of(config, hydra.runtime.choices, _folder(), group)
    job = replace(job, files=configs.files(config))
    if isinstance(job.logger, tracking.WandbSettings):
        tracking.check(job.logger)
    from defcvr.analyses.audit import training_warnings
    from defcvr.experiments import running

    def announce(opened: Loader, *notes: str) -> None:
        _say(*notes, *(f"Warning: {warning}" for warning in training_warnings(opened)))

    for record, notes in running.run_jobs([job], announce):
        if record.error:
            raise DefcvrError(record.error)
        _say(*notes)
        rows = [
            [k, v] for start in _SHOWN for k, v in record.metrics.items() if k.startswith(start)
        ]
        source = job.experiment.source
        table = ReportTable(
            [f"{record.method} on {source.name}", "value"], rows, note=source.credit
        )
        print(f"\n{table.text()}\nWritten to {job.folder}")
        return record.metrics["val/log_loss"]
    return float("nan")


def compare(config: DictConfig) -> None:
    from defcvr.experiments.design import Design, Plan
    from defcvr.experiments.study import run_study

    values = _values(config)
    if wandb := schemas.logger_of(values):
        if not isinstance(wandb, tracking.WandbSettings):
            raise DefcvrError(
                "A study logs no curves. Use logger=wandb for its tables, or `train -m`."
            )
        tracking.check(wandb)
    plan = Plan(
        Design.of(values["study"]),
        schemas.source_of(config, values),
        values["grid"],
        _folder(),
        {group: values[group] for group in ("trainer", "metrics")},
        config_folders(sys.argv),
    )
    result = run_study(plan, values["workers"], configs.files(config))
    print(f"{result.text}\nWritten to {result.page}")
    if isinstance(wandb, tracking.WandbSettings) and (
        address := tracking.log_study(wandb, result, plan.folder)
    ):
        print(address)


def report(config: DictConfig) -> None:
    from defcvr.reports.report import build_report

    elsewhere = any(o.startswith("hydra.run.dir=") for o in HydraConfig.get().overrides.hydra)
    result = build_report(Path(config.folder).expanduser(), _folder() if elsewhere else None)
    print(f"{result.text}\nWritten to {result.page}")


def _path(config: DictConfig, key: str) -> Path:
    if config[key] in (None, ""):
        raise DefcvrError(f"This command needs {key}=...")
    return Path(config[key]).expanduser()


def _model_and_output(config: DictConfig) -> tuple["Predictor", Path]:
    folder, output = _path(config, "model"), _path(config, "output")
    from defcvr.serving import storage

    if storage.is_stored_in(parent := link_target(output).parent):
        raise DefcvrError(f"{parent} holds a model and nothing else. Choose another output.")
    return storage.load(folder), output


def predict(config: DictConfig) -> None:
    values = _values(config)
    from defcvr.serving.predict import Question, write_scores

    question = Question(**{field.name: values[field.name] for field in fields(Question)})
    model, output = _model_and_output(config)
    tally = write_scores(model, _path(config, "input"), output, question)
    _say(*tally.sentences(), f"Written to {output}")


def _answer(
    kind: type[AnalysisResult],
    config: DictConfig,
    source: Source,
    analyse: Callable[[], AnalysisResult],
) -> None:
    """Runs an analysis with its folder locked, and saves the result and `.hydra/` together."""
    files = configs.files(config)
    names = (PAGE, *kind.files, *files)
    with OutputFolder(_folder(), kind.command, names, inputs_of(source)) as output:
        result = analyse()
        with output.replacing() as staged:
            report = output.path / result.write(staged).name
            write_texts(staged, files)
    print(f"{result.summary()}\n\nWritten to {report}")


def audit(config: DictConfig) -> None:
    from defcvr.analyses.audit import Audit, audit

    source = schemas.source_of(config, _values(config))

    def analyse() -> Audit:
        with ThreadPoolExecutor(1) as pool:  # Arrow reads the log while Python imports matplotlib.
            pool.submit(import_module, "defcvr.analyses.audit_plots")
            return audit(source)

    _answer(Audit, config, source, analyse)


def backtest(config: DictConfig) -> None:
    values = _values(config)
    source, methods = schemas.source_of(config, values), [values]
    if names := values["methods"]:
        keys = (o.lstrip("+~").partition("=")[0] for o in HydraConfig.get().overrides.task)
        if clash := [key for key in keys if key.partition(".")[0] in ("method", *PARTS)]:
            raise DefcvrError(f"methods takes presets as they are. Use method= to set {clash[0]}.")
        shared = {
            key: values[key] for key in ("trainer", *presets.TRIAL_KEYS) if values[key] is not None
        }
        names = names if isinstance(names, list) else [names]
        methods = [presets.compose(str(n), shared, config_folders(sys.argv)) for n in names]
    from defcvr.analyses.backtest import Backtest, backtest

    cutoffs, by = values["cutoffs"], values["by"] or None
    _answer(Backtest, config, source, lambda: backtest(source, methods, cutoffs, by))


def forecast(config: DictConfig) -> None:
    values = _values(config)
    source = schemas.source_of(config, values)
    from defcvr.analyses.forecast import Forecast, forecast

    _answer(Forecast, config, source, lambda: forecast(source, values, values["by"] or None))


def export(config: DictConfig) -> None:
    values, output = _values(config), _path(config, "output")
    if values["model"] or output.suffix.lower() == ".onnx":
        model, output = _model_and_output(config)
        from defcvr.serving.onnx_export import RULES, write_onnx

        _say(f"Inputs: {', '.join(write_onnx(model, output))}.", RULES, f"Written to {output}")
        return
    source = ClickSource.required(schemas.source_of(config, values), "Weighting")
    with writing(output, source.paths()) as write:
        from defcvr.analyses.row_weights import describe as describe_weights
        from defcvr.analyses.row_weights import row_weights

        log = source.open()
        weights = row_weights(log, values)
        for batch in log.rows_with(weights):
            write(batch)
    _say(*describe(log.snapshot), describe_weights(weights["weight"]), f"Written to {output}")


def simulate(config: DictConfig) -> None:
    values, output = _values(config), _path(config, "output")
    source = schemas.source_of(config, values)
    if not isinstance(source, SyntheticLogSource):
        raise DefcvrError("Only dataset=synthetic_log can be simulated.")
    if output.exists():
        raise DefcvrError(f"{output} exists, and may be a real log. Remove it, or choose another.")
    source.write(output, values["format"], values["follow_up"])
    _say(f"Wrote a synthetic log to {output}")


def dashboard(config: DictConfig) -> None:
    from defcvr.reports.dashboard import save_dashboard

    print(save_dashboard(config.project, config.entity))
