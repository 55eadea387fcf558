import os
import subprocess
import sys
from importlib.metadata import version

import pytest
from packaging.version import Version

from defcvr.cli.main import COMMANDS, main
from user_samples import arguments, exported


def test_an_audit_needs_no_torch_and_prints_to_an_ascii_terminal(tmp_path):
    exported().assign(town="Zürich").to_csv(tmp_path / "clicks.csv", index=False)
    code = "import sys; from defcvr.cli.main import main; main(); assert 'torch' not in sys.modules"
    settings = [*arguments("clicks.csv"), "dataset.where.town=Zürich", "hydra.run.dir=audit"]
    done = subprocess.run(
        [sys.executable, "-c", code, "audit", *settings],
        cwd=tmp_path,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
        check=True,
    )
    assert rb"town=Z\xfcrich" in done.stdout
    assert (tmp_path / "audit" / "report.html").is_file()


def test_the_usual_commands_on_a_log_import_no_torch(tmp_path):
    exported().to_csv(tmp_path / "clicks.csv", index=False)
    log, model = arguments("clicks.csv"), "model=0/model"
    lines = [
        ["train", *log, "dataset.as_of=2024-02-01"],
        ["train", "method=lightgbm", "method.rounds=2", *log],
        ["train", "method=counting", *log],
        ["backtest", "cutoffs=1", *log],
        ["forecast", *log],
        ["monitor", model, "dataset.path=clicks.csv"],
        ["explain", model],
    ]
    lazy = Version(version("lightgbm")) >= Version("4.7")  # Earlier ones may import matplotlib.
    code = f"""
import contextlib, sys
from defcvr.cli.main import main
for number, line in enumerate({lines!r}):
    sys.argv[1:] = [*line, f"hydra.run.dir={{number}}"]
    with contextlib.suppress(SystemExit):  # The monitor may alert.
        main()
    unused = {{"torch", "wandb", "scipy.stats", "sklearn", "pandas"}}
    unused |= {{"matplotlib"}} if {lazy} and line[0] == "train" else set()
    assert not unused & sys.modules.keys(), (line[:2], unused & sys.modules.keys())
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert len([*tmp_path.glob("?/.hydra")]) == len(lines)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_only_the_groups_that_a_command_takes(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    text = capsys.readouterr().out
    assert f"usage: defcvr {command}" in text
    assert "schema:" not in text
    assert "shared:" not in text
    assert ("logreg_fsiw," in text) == (command in ("train", "backtest", "forecast", "export"))


@pytest.mark.parametrize("command", ["abtest", "audit", "backtest", "forecast"])
def test_ratings_are_refused(command, tmp_path):
    with pytest.raises(SystemExit, match="needs a click log"):
        main([command, "dataset=synthetic", f"hydra.run.dir={tmp_path}"])


def test_a_simulated_log_replaces_no_file(tmp_path):
    (path := tmp_path / "clicks.csv").write_text("real")
    with pytest.raises(SystemExit, match="may be a real log"):
        main(["simulate", f"output={path}"])
    assert path.read_text() == "real"
