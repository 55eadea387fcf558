import pytest
import torch

from defcvr.stacking import StackedAdam

RATES, DECAYS = torch.tensor([0.1, 0.01, 0.03]), torch.tensor([0.0, 0.1, 0.01])


def start():
    return torch.randn(6, 2, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def stacked(decays=DECAYS):
    weight = torch.nn.Parameter(start())
    return weight, StackedAdam({weight: decays.double()}, RATES.double())


def descend(weight, optimiser, steps, rows=None):
    for step in range(steps):
        optimiser.zero_grad()
        (weight - step % 3).pow(4).sum().backward()
        if rows is not None:
            index = torch.tensor(rows(step))
            shares = weight.grad[index] / index.bincount()[index][:, None, None]
            weight.grad = torch.sparse_coo_tensor(
                index[None], shares, weight.shape, check_invariants=True
            )
        optimiser.step()


@pytest.mark.parametrize("trial", range(3))
def test_each_trial_equals_stock_adam(trial):
    weight, optimiser = stacked()
    descend(weight, optimiser, 30)
    alone = torch.nn.Parameter(start()[..., trial].clone())
    stock = torch.optim.Adam([alone], RATES[trial].item(), weight_decay=DECAYS[trial].item())
    descend(alone, stock, 30)
    torch.testing.assert_close(weight[..., trial], alone)


def test_dropping_a_trial_leaves_the_others_as_they_were():
    (whole, first), (part, second) = stacked(), stacked()
    descend(whole, first, 12)
    descend(part, second, 6)
    second.keep(torch.tensor([0, 2]))
    descend(part, second, 6)
    torch.testing.assert_close(part, whole[..., [0, 2]])


def test_sparse_steps_that_touch_every_row_follow_dense_ones_despite_repeats():
    (dense, first), (sparse, second) = stacked(), stacked()
    descend(dense, first, 10)
    descend(sparse, second, 10, lambda step: [3, 0, 3, 1, 2, 5, 4, 3, step % 6])
    torch.testing.assert_close(sparse, dense, atol=1e-3, rtol=0)  # Epsilon's place differs.


@pytest.mark.parametrize("trial", range(3))
def test_sparse_steps_equal_stock_sparse_adam(trial):
    def rows(step):
        return [3, 0, 3, 1, 2, 5, 4, 3, step % 6]

    weight, optimiser = stacked(0 * DECAYS)
    descend(weight, optimiser, 10, rows)
    alone = torch.nn.Parameter(start()[..., trial, None].clone())
    descend(alone, torch.optim.SparseAdam([alone], RATES[trial].item()), 10, rows)
    torch.testing.assert_close(weight[..., trial, None], alone, atol=1e-6, rtol=0)


def test_a_large_table_is_updated_in_blocks_to_the_same_effect(monkeypatch):
    (whole, first), (split, second) = stacked(), stacked()
    first.centre(whole, start() / 2)
    second.centre(split, start() / 2)
    descend(whole, first, 5)
    monkeypatch.setattr("defcvr.stacking.adam._BLOCK_FLOATS", 2)
    descend(split, second, 5)
    torch.testing.assert_close(split, whole)


def test_a_parameter_may_lie_in_memory_in_any_order(monkeypatch):
    monkeypatch.setattr("defcvr.stacking.adam._BLOCK_FLOATS", 2)
    usual, first = stacked()
    turned = torch.nn.Parameter(start().permute(2, 1, 0).contiguous().permute(2, 1, 0))
    descend(usual, first, 5)
    descend(turned, StackedAdam({turned: DECAYS.double()}, RATES.double()), 5)
    torch.testing.assert_close(turned, usual)


def test_a_sparse_step_leaves_other_rows_alone_and_a_row_pays_the_decay_that_it_sat_out():
    weight, optimiser = stacked()
    descend(weight, optimiser, 4, lambda step: [0, 1] if step == 3 else [0])
    torch.testing.assert_close(weight[2:], start()[2:])
    gradient = 4 * start()[1] ** 3 + 4 * DECAYS * start()[1]
    torch.testing.assert_close(optimiser.state[weight]["mean"][1], 0.1 * gradient)
    torch.testing.assert_close(weight[1], start()[1] - RATES * gradient.sign())
