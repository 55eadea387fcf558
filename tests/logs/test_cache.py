import errno
import multiprocessing
import os
import signal

import numpy as np
import pytest

from defcvr.data import table
from defcvr.data.pipeline import cache, events
from defcvr.errors import DefcvrError
from logs.log_samples import CLEAN, assert_same, written


@pytest.fixture
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("DEFCVR_CACHE", str(tmp_path / "cache"))
    return lambda: sorted(p for p in (tmp_path / "cache/logs").glob("*") if p.name != "locks")


def test_a_file_is_parsed_once_for_all_cut_offs_and_again_when_it_changes(
    tmp_path, entries, monkeypatch
):
    source = written(tmp_path, CLEAN)
    stamp = source.stamp()
    source.load(0)
    with monkeypatch.context() as patch:
        patch.setattr(events, "_read", None)
        assert len(source.replace(as_of="2024-03-10").clicks()) == 2
    assert len(entries()) == 3
    written(tmp_path, CLEAN + "2024-03-21 00:00:01,,a,1\n")
    assert source.stamp() != stamp
    assert len(source.clicks()) == 5


def test_a_damaged_entry_is_rebuilt(tmp_path, entries):
    source = written(tmp_path, CLEAN)
    source.load(0)
    for entry in entries():
        max(entry.iterdir(), key=lambda file: file.stat().st_size).write_bytes(b"cut")
    assert_same(source, source.replace(cache=False))


def test_a_full_disk_leaves_nothing(tmp_path, entries, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache.os, "fsync", full)
    with pytest.raises(DefcvrError, match=r"No space left.*dataset\.cache=false"):
        written(tmp_path, CLEAN).load(0)
    assert not entries()


def test_old_entries_are_evicted_and_stay_readable_for_their_users(
    tmp_path, entries, monkeypatch, posix_files
):
    monkeypatch.setenv("DEFCVR_CACHE_GB", "0")
    source = written(tmp_path, CLEAN)
    first = source.clicks()
    written(tmp_path, CLEAN, "other.csv").load(0)
    assert len(entries()) == 1
    assert first.wide_codes().tolist() == source.replace(cache=False).clicks().wide_codes().tolist()


def test_eviction_removes_only_entries(tmp_path, entries, monkeypatch):
    monkeypatch.setenv("DEFCVR_CACHE_GB", "0")
    names = ".git/HEAD", "june/sizes.json", f"{'a' * 32}/clicks.csv", ".partial-1-mine/a", "notes"
    mine = [tmp_path / "cache/logs" / name for name in names]
    for path in mine:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    for key in ("first",), ("second",):
        cache.cached(key, _fill)
    assert all(path.exists() for path in mine)
    assert len(entries()) == len(mine) + 1


def _fill(store):
    store.put_json("value", os.getpid())


def _fill_and_die(store):
    _fill(store)
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_processes_share_one_entry_and_clear_up_after_a_kill(entries):
    context, key = multiprocessing.get_context("fork"), ("shared",)
    killed = context.Process(target=cache.cached, args=(key, _fill_and_die))
    killed.start()
    killed.join()
    [left] = entries()
    assert cache.CacheEntry.open(left) is None
    cache.cached(("other",), _fill)
    assert not left.exists()

    seen = context.SimpleQueue()
    racers = [
        context.Process(target=lambda: seen.put(cache.cached(key, _fill).json("value")))
        for _ in range(3)
    ]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
        assert racer.exitcode == 0
    [filler] = {seen.get() for _ in racers}
    assert filler != killed.pid
    assert [entry.name.isalnum() for entry in entries()] == [True, True]


def test_a_large_mapped_store_reads_like_one_in_memory(entries, monkeypatch):
    codes, random = np.arange(3000, dtype=np.int32).reshape(-1, 3), np.random.default_rng(0)
    mapped = cache.cached(("codes",), lambda entry: entry.put_array("codes", [codes]))
    store = mapped.array("codes", np.int32).reshape(codes.shape)
    monkeypatch.setattr(table, "_MAPPED_BYTES", 600)
    whole, rows = table.Table.final(store, codes[:, 0] % 2 == 0), random.permutation(1000)[:700]
    np.testing.assert_array_equal(whole.codes(slice(10, 900)), codes[10:900])
    np.testing.assert_array_equal(whole.take(rows).field(1), codes[rows, 1])
    groups = np.array_split(rows, 33)
    for group, part in zip(groups, whole.gathered(groups), strict=True):
        np.testing.assert_array_equal(part.codes(), codes[group])
        np.testing.assert_array_equal(part.converted, whole.converted[group])
