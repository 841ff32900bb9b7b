"""A small table with every type of column, and a target that depends on most of them."""

import numpy as np
import pandas as pd

from rbf_torch.tables.encoders import MAX_CATEGORIES

SHOP_COUNT = MAX_CATEGORIES + 6


def make_mixed_frame(row_count, seed=0):
    rng, effects = np.random.default_rng(seed), np.random.default_rng(99).normal(size=SHOP_COUNT)
    shops, area = rng.integers(SHOP_COUNT, size=row_count), rng.uniform(0, 2, row_count)
    frame = pd.DataFrame(
        {
            "area": np.where(rng.random(row_count) < 0.1, np.nan, area),
            "city": rng.choice(np.array(["Oslo", "NA", "=1+1", None]), row_count),
            "zone": pd.Categorical(rng.choice([30, 10, 20], row_count)),
            "is_new": rng.random(row_count) < 0.5,
            "shop": [f"shop {index}" for index in shops],
            "noise": rng.integers(100, size=row_count),
        }
    )
    y = area + (frame.city == "Oslo") + (frame.zone == 20) + frame.is_new + effects[shops]
    return frame, y.to_numpy(float) + rng.normal(0, 0.1, row_count)
