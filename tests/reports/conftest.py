import shutil
import subprocess

import pytest

from defcvr.reports.records import Record


@pytest.fixture(scope="session")
def trial():
    """Makes a record. Further keywords are its settings."""

    def make(method="mf", seed=0, val=0.5, auc=None, *, fields=None, **settings):
        metrics = {"val/log_loss": val, "test/auc": auc}
        values = {
            "protocol": {"dataset.name": "toy"},
            "metrics": {name: value for name, value in metrics.items() if value is not None},
        } | (fields or {})
        if values.get("error"):
            values["metrics"] = {}
        return Record(method, seed, settings, **values)

    return make


@pytest.fixture
def awkward():
    """Names that mean something in one output format or another."""
    return [
        *("<script>alert(1)</script>", "=1+1", "a'b", "50%_off", "$x$", r"$\oops$", "a|b"),
        *("_é_ & ß", "[1]*", 'say "#~^{"', "--", "東京", "\x1b[31mred\nline"),
    ]


@pytest.fixture
def compile_latex(tmp_path):
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")

    def run(body, packages="booktabs"):
        document = (
            rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}"
            f"\n{body}\n\\end{{document}}\n"
        )
        (tmp_path / "paper.tex").write_text(document, encoding="utf-8")
        command = ["pdflatex", "-draftmode", "-halt-on-error", "-interaction=nonstopmode", "paper"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
        assert done.returncode == 0, done.stdout[-1000:]
        return done.stdout

    return run
