"""One function for each command. Each imports what it needs, so that none waits for the others."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from importlib import import_module
from pathlib import Path
from typing import TypeVar

from hydra.types import RunMode

from defcvr.analyses.result import PAGE, AnalysisResult
from defcvr.cli.configs import CommandConfig
from defcvr.config import presets
from defcvr.config.recipe import PARTS
from defcvr.config.spec import ComponentSpec
from defcvr.data.dataset import Loader, Source
from defcvr.data.io.urls import is_url, require_local
from defcvr.data.io.writing import writing
from defcvr.data.logs import ClickSource, SyntheticLogSource
from defcvr.data.pipeline.notes import describe
from defcvr.errors import DefcvrError
from defcvr.experiments.inputs import inputs_of
from defcvr.reports import tracking
from defcvr.reports.tables import ReportTable
from defcvr.serving import storage
from defcvr.serving.predictor import Predictor
from defcvr.system.files import link_target, write_texts
from defcvr.system.folders import OutputFolder
from defcvr.terminal import say

Result = TypeVar("Result", bound=AnalysisResult)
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
"""How the names of the metrics that `train` prints begin."""


def train(config: CommandConfig) -> float:
    """Returns the validation log loss, for sweepers that optimise it."""
    hydra = config.hydra
    group = Path(hydra.sweep.dir).name if hydra.mode == RunMode.MULTIRUN else None
    job = replace(config.job(config.folder, group), files=config.hydra_files())
    if isinstance(job.logger, tracking.WandbSettings):
        tracking.check(job.logger)
    from defcvr.analyses.audit import training_warnings
    from defcvr.experiments import running

    def announce(opened: Loader, *notes: str) -> None:
        say(*notes, *(f"Warning: {warning}" for warning in training_warnings(opened)))

    for record, notes in running.run_jobs([job], announce):
        if record.error:
            raise DefcvrError(record.error)
        say(*notes)
        rows = [
            [k, v] for start in _SHOWN for k, v in record.metrics.items() if k.startswith(start)
        ]
        source = job.experiment.source
        table = ReportTable(
            [f"{record.method} on {source.name}", "value"], rows, note=source.credit
        )
        say("", *table.text().splitlines(), f"Written to {job.folder}")
        return record.metrics.get("val/log_loss", float("nan"))
    return float("nan")


def stream(config: CommandConfig) -> None:
    from defcvr.analyses.stream import Stream, continue_stream, stream

    config.check_stream("model", "stream")
    if "metrics" in config.values:
        raise DefcvrError("A stream's scores have no settings. Leave out metrics.")
    if not config.values["model"]:
        _answer(Stream, config, lambda source: stream(source, config.values, config.config_folders))
        return
    if clash := [".".join(key) for key in _typed(config) if key[0] in presets.STREAM_KEYS]:
        name = clash[0].removeprefix("stream_")
        raise DefcvrError(f"A stored stream keeps its settings. Leave out {name}.")
    model, given = storage.load(config.path("model")), _given(config)
    _answer(Stream, config, lambda source: continue_stream(model, source, given))


def _compare_streams(config: CommandConfig) -> None:
    from defcvr.analyses.stream_study import StreamStudy, stream_study

    config.check_stream("stream", "protocols", "workers")
    values, folders = config.values, config.config_folders
    _answer(StreamStudy, config, lambda source: stream_study(source, values, folders))


def compare(config: CommandConfig) -> None:
    if "stream" in config.values:
        return _compare_streams(config)
    from defcvr.experiments.design import StudyConfig, StudyPlan
    from defcvr.experiments.study import run_study

    values, wandb = config.values, config.logger()
    if isinstance(wandb, ComponentSpec):
        raise DefcvrError("A study logs no curves. Use logger=wandb for its tables, or `train -m`.")
    if wandb:
        tracking.check(wandb)
    study = StudyConfig.of(values["study"])
    shared = {group: values[group] for group in (*presets.GROUPS, "metrics") if group in values}
    shared["scheduler"] = config.unresolved("scheduler")  # It follows each method's own epochs.
    plan = StudyPlan(
        study, config.source(), values["grid"], config.folder, shared, config.config_folders
    )
    result = run_study(plan, values["workers"], config.hydra_files())
    say(*result.text.splitlines(), f"Written to {result.page}")
    if wandb and (address := tracking.log_study(wandb, result, plan.folder)):
        say(address)


def report(config: CommandConfig) -> None:
    from defcvr.reports.report import build_report

    elsewhere = any(o.startswith("hydra.run.dir=") for o in config.hydra.overrides.hydra)
    result = build_report(config.path("folder"), config.folder if elsewhere else None)
    say(*result.text.splitlines(), f"Written to {result.page}")


def _model_and_output(config: CommandConfig) -> tuple[Predictor, Path]:
    folder, output = config.path("model"), config.path("output")
    if storage.is_stored_in(parent := link_target(output).parent):
        raise DefcvrError(f"{parent} holds a model and nothing else. Choose another output.")
    return storage.load(folder), output


def predict(config: CommandConfig) -> None:
    from defcvr.serving.predict import PredictSettings, write_scores

    question = PredictSettings(
        **{field.name: config.values[field.name] for field in fields(PredictSettings)}
    )
    model, output = _model_and_output(config)
    place, engine = config.text("output"), config.values["engine"]
    if engine == "spark":
        from defcvr.serving import on_spark

        place = place if is_url(place) else str(output.absolute())
        tally = on_spark.write_scores(model, config.text("input"), place, question)
    elif engine == "local":
        require_local(place)
        tally = write_scores(model, config.text("input"), output, question)
    else:
        raise DefcvrError(f"engine={engine} is not valid: write local or spark.")
    say(*tally.sentences(), f"Written to {place if is_url(place) else output}")


def _answer(
    kind: type[Result], config: CommandConfig, analyse: Callable[[Source], Result]
) -> Result:
    source = config.source()
    return _write(kind, config, inputs_of(source), lambda: analyse(source))


def _write(
    kind: type[Result],
    config: CommandConfig,
    inputs: tuple[Path, ...],
    analyse: Callable[[], Result],
) -> Result:
    """Runs an analysis with its folder locked, and saves the result and `.hydra/` together."""
    files = config.hydra_files()
    names = (PAGE, *kind.files, *files)
    with OutputFolder(config.folder, kind.command, names, inputs) as output:
        result = analyse()
        with output.replacing() as staged:
            report = output.path / result.write(staged).name
            write_texts(staged, files)
    say(*result.summary().splitlines(), "", f"Written to {report}")
    return result


def audit(config: CommandConfig) -> None:
    from defcvr.analyses.audit import Audit, audit

    def analyse(source: Source) -> Audit:
        with ThreadPoolExecutor(1) as pool:  # Arrow reads the log while Python imports matplotlib.
            pool.submit(import_module, "defcvr.analyses.audit_plots")
            return audit(source)

    if not isinstance(strict := config.values["strict"], bool):
        raise DefcvrError(f"strict={strict} is not valid: write true or false.")
    if _answer(Audit, config, analyse).findings and strict:
        raise SystemExit(3)


def backtest(config: CommandConfig) -> None:
    values, methods = config.values, [config.values]
    if names := values["methods"]:
        keys = (o.lstrip("+~").partition("=")[0] for o in config.hydra.overrides.task)
        if clash := [key for key in keys if key.partition(".")[0] in ("method", *PARTS)]:
            raise DefcvrError(f"methods takes presets as they are. Use method= to set {clash[0]}.")
        names = names if isinstance(names, list) else [names]
        methods = [config.overridden(f"method='{name}'").values for name in names]
    from defcvr.analyses.backtest import Backtest, backtest

    cutoffs, by = values["cutoffs"], values["by"] or None
    _answer(Backtest, config, lambda source: backtest(source, methods, cutoffs, by))


def forecast(config: CommandConfig) -> None:
    from defcvr.analyses.forecast import forecast, forecast_stored
    from defcvr.analyses.forecast_result import Forecast
    from defcvr.analyses.forecast_rows import ForecastSettings

    values = config.values
    question = ForecastSettings.of(
        {each.name: values[each.name] for each in fields(ForecastSettings)}
    )
    if not values["model"]:
        _answer(Forecast, config, lambda source: forecast(source, values, question))
        return
    if clash := [key for key in _typed(config) if key[0] in presets.METHOD_KEYS]:
        raise DefcvrError(f"A stored model is not trained again. Leave out {'.'.join(clash[0])}.")
    model, given = storage.load(config.path("model")), _given(config)
    _answer(Forecast, config, lambda source: forecast_stored(model, source, question, given))


def _typed(config: CommandConfig) -> list[list[str]]:
    """The keys on the command line, each split at its dots."""
    return [o.lstrip("+~").partition("=")[0].split(".") for o in config.hydra.overrides.task]


def _given(config: CommandConfig) -> list[str]:
    """The settings of the data set that were typed."""
    return [key[1] for key in _typed(config) if key[0] == "dataset" and key[1:]]


def abtest(config: CommandConfig) -> None:
    from defcvr.analyses.abtest import ABTest, abtest

    arm, control, unit = (config.values[name] for name in ("arm", "control", "unit"))
    _answer(ABTest, config, lambda source: abtest(source, arm, control, unit))


def monitor(config: CommandConfig) -> None:
    from defcvr.analyses.monitor import Monitor, monitor

    model, by, since = (
        storage.load(config.path("model")),
        config.values["by"],
        config.values["since"],
    )
    given = _given(config)
    result = _answer(
        Monitor, config, lambda source: monitor(model, source, by or None, since, given)
    )
    if result.alerts:
        raise SystemExit(3)


def explain(config: CommandConfig) -> None:
    from defcvr.analyses.explain import Explanation, explain

    model = storage.load(config.path("model"))
    _write(Explanation, config, (), lambda: explain(model))


def export(config: CommandConfig) -> None:
    values, output = config.values, config.path("output")
    asked = {name: values[name] for name in ("horizon", "elapsed", "click_time")}
    if values["model"] or output.suffix.lower() == ".onnx":
        model, output = _model_and_output(config)
        from defcvr.serving.onnx_export import RULES, write_onnx

        inputs, outputs = map(", ".join, write_onnx(model, output, **asked))
        say(f"Inputs: {inputs}. Outputs: {outputs}.", RULES, f"Written to {output}")
        return
    if misplaced := [name for name in asked if asked[name] is not None]:
        raise DefcvrError(f"{misplaced[0]}= is for a model's ONNX graph. Remove it, or set model=.")
    source = ClickSource.required(config.source(), "Weighting")
    with writing(output, source.paths()) as write:
        from defcvr.analyses.row_weights import describe as describe_weights
        from defcvr.analyses.row_weights import row_weights

        log = source.open()
        weights = row_weights(log, values)
        for batch in log.rows_with(weights):
            write(batch)
    say(*describe(log.snapshot), describe_weights(weights["weight"]), f"Written to {output}")


def simulate(config: CommandConfig) -> None:
    values, output = config.values, config.path("output")
    source = config.source()
    if not isinstance(source, SyntheticLogSource):
        raise DefcvrError("Only dataset=synthetic_log can be simulated.")
    if output.exists():
        raise DefcvrError(f"{output} exists, and may be a real log. Remove it, or choose another.")
    source.write(output, values["format"], values["follow_up"])
    say(f"Wrote a synthetic log to {output}")


def dashboard(config: CommandConfig) -> None:
    from defcvr.reports.dashboard import save_dashboard

    say(save_dashboard(config.values["project"], config.values["entity"]))
