import numpy as np
import pytest

from defcvr.cohorts import priors
from defcvr.cohorts.bins import Bins


@pytest.mark.parametrize("size", [1, 2, 9])
def test_the_evidence_for_a_variance_is_that_of_the_normal_model(size):
    random = np.random.default_rng(size)
    root, score = random.normal(size=(3, size, size)), random.normal(size=(3, size))
    information, changes = root @ root.transpose(0, 2, 1) / 50, np.array([-0.5, 0, 2, 90])

    def direct(change):
        systems = np.eye(size) + change * information
        fit = change * (score * np.linalg.solve(systems, score[..., None])[..., 0]).sum()
        return (fit - np.linalg.slogdet(systems)[1].sum()) / 2

    found = priors._evidence(information, score, changes)
    assert found == pytest.approx([*map(direct, changes)], rel=1e-4)


def test_a_kernels_root_has_its_rank():
    bins = Bins.widening(0, 200, 20)
    for kernel, rank in ((priors.reverting(bins, 40), len(bins)), (priors.constant(bins), 1)):
        root = priors.Effect("any", "click", kernel).root
        assert root.shape == (len(bins), rank)
        assert root @ root.T == pytest.approx(kernel)
