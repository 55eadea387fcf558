"""Runs the named benchmarks, or all of them, and prints Markdown tables.

Run nothing else meanwhile. Those on real data need $DEFCVR_DATA with
coat/coat.zip, repeat_purchases/log.parquet and logs/.
"""

import argparse
import os
import tempfile
from pathlib import Path
from pkgutil import resolve_name

BENCHMARKS = {
    "million": "million:million",
    "fit": "ratings_speed:single_fits",
    "sweep": "ratings_speed:sweeps",
    "table1": "ratings_speed:table1",
    "peers": "peers:training",
    "serving": "peers:serving",
    "one_row": "one_row:one_row",
    "commands": "commands:commands",
    "tools": "commands:tools",
    "growth": "commands:growth",
    "families": "commands:families",
    "scale": "scale:scale",
    "ddp": "scale:processes",
    "spark": "cluster:compare",
    "kills": "kills:kills",
    "coat": "accuracy:coat",
    "logs": "real_logs:replays",
    "truth": "accuracy:truth",
    "balancing": "accuracy:balancing",
    "coverage": "forecasts:synthetic",
    "money": "money:synthetic",
    "expected_value": "money:per_click",
    "rebuy": "money:rebuy",
    "forecasts": "forecasts:purchases",
    "log_forecasts": "real_logs:forecasts",
    "abtest": "abtests:synthetic",
    "abtest_halves": "abtests:halves",
    "abtest_peeking": "abtests:peeking",
    "alerts": "monitoring:synthetic",
    "log_alerts": "monitoring:real",
    "explain": "explaining:truth",
    "reports": "events:late_reports",
    "attribution": "events:attribution",
    "attribution_speed": "events:attribution_speed",
    "streams": "streams:table",
    "stream_speed": "streams:speed",
    "counts": "counts:agreement",
    "nowcast": "nowcast:task",
    "nowcast_before": "nowcast:before",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    subset = parser.add_argument_group("a part of the benchmark `logs`")
    subset.add_argument("--methods", nargs="+", help="such as auto, 'CatBoost*' or '*mature*'")
    subset.add_argument("--logs", nargs="+", help="such as oulad or repeat_purchases")
    subset.add_argument("--cutoffs", nargs="+", help="dates, in place of each log's own")
    options = {key: value for key, value in vars(parser.parse_args()).items() if value}
    names = options.pop("names", list(BENCHMARKS))
    if options and names != ["logs"]:
        parser.error("--methods, --logs and --cutoffs go with the benchmark logs alone")
    if unknown := set(names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {unknown.pop()}")
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["DEFCVR_CACHE"] = f"{scratch}/cache"
            for table in resolve_name(f"benchmarks.{BENCHMARKS[name]}")(Path(scratch), **options):
                print(table.markdown(), flush=True)
