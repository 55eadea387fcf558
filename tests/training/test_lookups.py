import pytest
import torch

from defcvr.stacking.layers import _Lookup


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("shape", [(1,), (3,), (1, 1), (4, 1), (2, 3)])
@pytest.mark.parametrize(("fields", "rows"), [(1, 1), (1, 9), (3, 9), (3, 0)])
def test_a_lookup_and_its_gradient_equal_plain_indexing(fields, rows, shape, sparse, summed):
    random = torch.Generator().manual_seed(0)
    weight = torch.randn(12, *shape, generator=random, requires_grad=True)
    index = torch.randint(1, 11, (fields, rows), generator=random, dtype=torch.int32)
    expected = weight[index].sum(0) if summed else weight[index]
    found = _Lookup.apply(weight, index, sparse, summed)
    torch.testing.assert_close(found, expected)
    slope = torch.randn(expected.shape, generator=random)
    ours, stock = (torch.autograd.grad(each, weight, slope)[0] for each in (found, expected))
    assert ours.is_sparse == sparse
    torch.testing.assert_close(ours.to_dense(), stock)
