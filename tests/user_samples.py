"""A small synthetic export, and its settings for Python and for the command line."""

from functools import cache

import defcvr

AWKWARD = ["<script>", "=1+1", "a'b", "50%_off"]
COLUMNS = {
    "click_time": "clicked_at",
    "conversion_time": "bought_at",
    "categorical": ["campaign", "device"],
    "numeric": ["price"],
    "window": "14d",
}


def exported(**settings):
    """Its four campaigns have awkward names."""
    shape = {"rows": 8000, "days": 60, "cardinalities": [4, 3], "window": "14d", "base_rate": 0.3}
    clicks = defcvr.simulate(**shape | settings).to_pandas()
    names = {f"campaign_{number + 1}": name for number, name in enumerate(AWKWARD)}
    return clicks.assign(campaign=clicks["campaign"].map(names))


@cache
def fitted():
    return defcvr.CVRModel("logreg_dfm", **COLUMNS).fit(exported())


def arguments(path):
    """`COLUMNS`, as typed."""
    typed = {k: v if isinstance(v, str) else f"[{','.join(v)}]" for k, v in COLUMNS.items()}
    return ["dataset=log", *(f"dataset.{k}={v}" for k, v in {"path": path, **typed}.items())]
