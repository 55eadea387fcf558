"""`engine=spark`, on a local session."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import defcvr
from defcvr.cli.main import main
from defcvr.errors import DefcvrError
from logs.log_shapes import COMMON, MONEY, shaped, simulated

SparkSession = pytest.importorskip("pyspark.sql").SparkSession


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    """Its executors cannot import torch."""
    if not (shutil.which("java") or os.environ.get("JAVA_HOME")):
        pytest.skip("Spark needs Java.")
    if sys.platform == "win32" and "HADOOP_HOME" not in os.environ:
        pytest.skip("On Windows, Spark needs Hadoop's winutils.")
    folder = tmp_path_factory.mktemp("executors")
    (folder / "torch.py").write_text("raise ModuleNotFoundError(\"No module named 'torch'\")")
    path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    settings = {
        "spark.master": "local[1]",
        "spark.ui.enabled": "false",
        "spark.log.level": "OFF",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.codegen.wholeStage": "false",  # Compiling takes longer than these few rows.
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
        "spark.sql.session.timeZone": "Asia/Kolkata",
        "spark.sql.warehouse.dir": str(folder),
        "spark.executorEnv.PYTHONPATH": path,
    }
    on_interrupt = signal.getsignal(signal.SIGINT)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        session = SparkSession.builder.config(map=settings).getOrCreate()
    yield session
    session.stop()
    signal.signal(signal.SIGINT, on_interrupt)  # Spark's would outlast it, and fail.


@pytest.fixture(scope="module")
def log():
    return simulated(12_000)


def on_spark(spark, table):
    """Times without a zone become those of the session's."""
    if table is None:
        return None
    return spark.createDataFrame(pa.Table.from_pandas(table, preserve_index=False)).coalesce(2)


def assert_same_audit(one, other, rel=1e-9):
    counts = ["date", "clicks", "conversions"]
    assert one.table.select(counts).to_pydict() == other.table.select(counts).to_pydict()
    assert one.figures == pytest.approx(other.figures, rel=rel)


def test_spark_joins_samples_and_scores(spark, log, tmp_path, monkeypatch, capsys):
    """One test, since starting Java takes longer than all of it, and each worker would."""
    for shape, rows in ("apart", 6000), ("first_click", None):
        clicks, orders, settings = shaped(log, shape)
        settings["timezone"] = None
        frames = on_spark(spark, clicks), on_spark(spark, orders)
        drawn = defcvr.audit(*frames, **settings, max_rows=rows)
        assert_same_audit(drawn, defcvr.audit(clicks, orders, **settings), 0.01 if rows else 1e-6)
        assert "Asia/Kolkata" in drawn.notes[0]

    # From files, the same rows are drawn as on the local engine.
    monkeypatch.chdir(tmp_path)
    log.rename(columns={"device": "Ad Group.id"}).to_parquet("log", partition_cols=["Ad Group.id"])
    settings = COMMON | MONEY | {"categorical": ["campaign", "Ad Group.id"], "max_rows": 5000}
    model = defcvr.CVRModel(**settings, engine="spark").fit("log")
    one, other = (
        model.forecast("log", by="Ad Group.id", engine=engine, max_rows=5000)
        for engine in ("spark", "local")
    )
    assert one.total == pytest.approx(other.total, rel=1e-6)
    assert one.table["clicks"].to_pylist() == log.groupby("device").size().tolist()

    rows = pd.read_parquet("log").astype({"Ad Group.id": str}).assign(cvr=1)
    scored = model.predict(on_spark(spark, rows), "2d").toPandas()
    np.testing.assert_allclose(scored["cvr"], model.predict(rows), rtol=1e-9)
    np.testing.assert_allclose(scored["cvr_horizon"], model.predict(rows, "2d"), rtol=1e-9)
    np.testing.assert_allclose(scored["expected_value"], model.predict_value(rows), rtol=1e-9)
    assert (scored["input_cvr"] == 1).all()

    model.save("model")
    command = "defcvr", "predict", "engine=spark", "model=model"
    monkeypatch.setattr(sys, "argv", [*command, "input=log", "output=out.parquet"])
    main()
    assert "Scored 12,000 rows." in capsys.readouterr().out
    written = pq.read_table("out.parquet").to_pandas().set_index("id").loc[rows["id"]]
    np.testing.assert_allclose(written["cvr"], model.predict(rows), rtol=1e-9)

    with pytest.raises(DefcvrError, match="has no column 'campaign'"):
        model.predict(on_spark(spark, rows.drop(columns="campaign")))
    with pytest.raises(DefcvrError, match="two columns 'id'"):
        model.predict(on_spark(spark, rows).select("*", "id"))
    nested = pa.table(rows[:9]).append_column("utm", pa.array([{"source": " a "}] * 9))
    pq.write_table(nested, "nested.parquet")
    url = f"output={tmp_path.as_uri()}/out.csv"
    monkeypatch.setattr(sys, "argv", [*command, "input=nested.parquet", url])
    main()
    assert (pd.read_csv(next(tmp_path.glob("out.csv/*.csv")))["utm.source"] == " a ").all()

    broken = log.astype({"price": str})
    broken.loc[77, "price"] = "free"
    frame = on_spark(spark, broken)
    spark.conf.set("spark.sql.session.timeZone", "GMT+08:00")  # A name that only Java knows.
    with pytest.raises(DefcvrError, match=r"^The clicks table's partition 0, row 78, .*'free'"):
        defcvr.audit(frame, **COMMON | {"timezone": None})


def test_without_java_the_error_is_short(log, tmp_path):
    log[:100].to_csv(tmp_path / "log.csv")
    words = [f"dataset.{name}={COMMON[name]}" for name in ("click_time", "conversion_time")]
    done = subprocess.run(
        [sys.executable, "-m", "defcvr", "audit", "engine=spark", "dataset.path=log.csv", *words],
        cwd=tmp_path,
        env=os.environ | {"JAVA_HOME": str(tmp_path), "SPARK_LOCAL_IP": "127.0.0.1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode
    assert "It needs Java 17" in done.stderr
    assert "Traceback" not in done.stderr
