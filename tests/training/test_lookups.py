import math

import pytest
import torch

from defcvr.config import presets
from defcvr.config.trial import Trial
from defcvr.stacking import Embedding, Setup
from samples import ratings

SIZES = [5, 3, 4]


@pytest.fixture(scope="module")
def make():
    data, backbone = ratings(), presets.load("mf").backbone

    def table(trials, shape, fields):
        setup = Setup(data.encoder, data.curve, [Trial(seed) for seed in range(trials)], backbone)
        return Embedding(setup, *shape, std=1.0, sizes=SIZES[:fields])

    return table


@pytest.mark.parametrize("way", ["dense", "sorted", "sparse", "collected"])
@pytest.mark.parametrize(("trials", "shape"), [(1, ()), (3, ()), (1, (1,)), (1, (4,)), (3, (2,))])
@pytest.mark.parametrize(("fields", "rows"), [(1, 1), (1, 9), (3, 9), (3, 0)])
def test_lookups_and_their_gradient_equal_plain_indexing(
    make, fields, rows, trials, shape, way, monkeypatch
):
    monkeypatch.setattr("defcvr.stacking.rows._WORTH_SORTING", 0 if way == "sorted" else math.inf)
    table = make(trials, shape, fields)
    table.sparse = way in ("sparse", "collected")
    table.lookups = [] if way == "collected" else None
    codes = torch.randint(3, (rows, fields), generator=torch.Generator().manual_seed(0))
    plain = table.weight[codes.T + table.offsets]
    each, total = table(codes), table.total(codes)
    torch.testing.assert_close((each, total), (plain, plain.sum(0)))

    [expected] = torch.autograd.grad(
        (plain * 2).sin().sum() + plain.sum(0).cos().sum(), table.weight
    )
    table(codes)  # A lookup that the loss does not use.
    (each.mul_(2).sin().sum() + total.cos().sum()).backward()
    if way == "collected":
        table.collect_gradient()
    assert table.weight.grad.is_sparse == table.sparse
    torch.testing.assert_close(table.weight.grad.to_dense(), expected)
