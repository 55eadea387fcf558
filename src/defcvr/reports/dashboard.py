"""A W&B workspace for sweeps and studies."""

from typing import Any

from defcvr.errors import DefcvrError
from defcvr.reports.tracking import require_login

_SELECT = "val/log_loss"
_SCORES = ("test/auc", "test/log_loss", "test/pr_auc", "test/calibration_ratio")


def dashboard(project: str, entity: str) -> Any:
    """The definition, as a `wandb_workspaces` workspace that has not been saved."""
    try:
        import wandb_workspaces.reports.v2 as panels
        import wandb_workspaces.workspaces as workspaces
    except ImportError:
        raise DefcvrError(
            "The dashboard needs wandb-workspaces. Run: pip install 'defcvr[dashboard]'"
        ) from None

    config, select = panels.Config, panels.SummaryMetric(_SELECT)
    column = panels.ParallelCoordinatesPlotColumn
    axes = [column(config("method")), column(config("lr"), log=True)]
    axes += [column(config("weight_decay"), log=True), column(select)]
    sections: dict[str, list[Any]] = {
        "Tuning": [
            panels.ParallelCoordinatesPlot(title="Settings and validation score", columns=axes),
            panels.ParameterImportancePlot(with_respect_to=_SELECT),
            *(
                panels.ScatterPlot(title=f"{_SELECT} by {key}", x=config(key), y=select, log_x=True)
                for key in ("lr", "weight_decay")
            ),
        ],
        "Training": [
            panels.LinePlot(title=metric, x="epoch", y=[metric], groupby=config("method"))
            for metric in ("train/loss", _SELECT)
        ],
        "Test scores": [
            panels.BarPlot(
                title=f"{metric}, mean of the visible runs",
                metrics=[metric],
                groupby=config("method"),
                groupby_aggfunc="mean",
                groupby_rangefunc="stderr",
            )
            for metric in _SCORES
        ],
        "Study": [
            panels.WeavePanelSummaryTable(table_name="study/table"),
            *(
                panels.MediaBrowser(title=name.capitalize(), media_keys=[f"study/{name}"])
                for name in ("scores", "reliability", "tuning")
            ),
        ],
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="defcvr sweeps",
        sections=[
            workspaces.Section(name=name, panels=content, is_open=True)
            for name, content in sections.items()
        ],
        runset_settings=workspaces.RunsetSettings(
            order=[workspaces.Ordering(workspaces.Summary(_SELECT), ascending=True)]
        ),
    )


def save_dashboard(project: str, entity: str) -> str:
    """Saves the dashboard as a new view of an existing project, and returns its address."""
    if not (project and entity):
        raise DefcvrError("Say where to save the dashboard: project=NAME entity=USER_OR_TEAM.")
    workspace = dashboard(project, entity)
    import wandb

    try:
        require_login(wandb, "Run `wandb login` or set WANDB_API_KEY.")
        return workspace.save().url
    except DefcvrError:
        raise
    except Exception as error:  # The library passes on the errors of several transports.
        reason = str(error).partition("\n")[0].rstrip(".")
        raise DefcvrError(
            f"The dashboard was not saved: {reason}. "
            f"Check your connection, and that {entity}/{project} exists and is yours to change."
        ) from error
