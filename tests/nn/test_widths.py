"""Widths from data against a brute-force neighbour search."""

import pytest
import torch

from rbf_torch.nn import widths


@pytest.mark.parametrize("feature_count", [1, 2, 8])
def test_widths_follow_the_local_spacing_beyond_one_leaf(feature_count, device, monkeypatch):
    scales = torch.where(torch.rand(2000, 1) < 0.85, 0.1, 5.0)
    centers = (torch.randn(2000, feature_count) * scales).to(device)
    expected = widths.from_data(centers, centers, "center")
    monkeypatch.setattr(widths, "LEAF_SIZE", 500)
    ratios = widths.from_data(centers, centers, "center") / expected
    assert ratios.min() > 1 - 1e-9 and ratios.median() < 1.1 and ratios.quantile(0.95) < 1.5
