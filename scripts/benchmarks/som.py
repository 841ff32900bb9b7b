"""Self-organising maps beside fastersom, torchsom and MiniSom."""

import contextlib
import io
import math

import harness
import numpy as np
import torch
from harness import duration, header, lead, race, row
from scipy import ndimage

from rbf_torch import SOM

fastersom = harness.peer("fastersom")
torchsom = harness.peer("torchsom")
minisom = harness.peer("minisom")

CASES = [("protein", 30), ("shuttle", 50), ("mnist", 20)]
EPOCHS = 10


def quality(x, units, side):
    """Quantisation and topographic error in float64; units that touch at a corner are adjacent."""
    units = torch.as_tensor(units).double().reshape(side * side, -1)
    best = [
        torch.cdist(t.double(), units).topk(2, largest=False)
        for t in torch.as_tensor(x).split(4096)
    ]
    distances, (first, second) = (
        torch.cat([b.values[:, 0] for b in best]),
        torch.cat([b.indices for b in best]).T,
    )
    apart = ((first // side - second // side).abs() > 1) | (
        (first % side - second % side).abs() > 1
    )
    return f"{distances.mean():.4f}, {apart.double().mean():.2%}"


def fastersom_schedule(side):
    """Its default widths. It decays towards a tenth of the first, and stops an epoch short."""
    start = math.ceil(side / 2) / 2
    return start, start * 0.1 ** ((EPOCHS - 1) / EPOCHS)


def batch_row(name, x, side):
    def ours(**options):
        return SOM((side, side), epochs=EPOCHS, seed=0, **options).fit(x).centers

    times, maps = race(
        {
            "ours": ours,
            "same": lambda: ours(sigma=fastersom_schedule(side)),
            "every row": lambda: ours(shortcuts=False),
            "fastersom": lambda: (
                fastersom.SOM(side, side, EPOCHS, random_state=0, device="cpu").fit(x).weights_
            ),
        }
    )
    cells = [
        f"{duration(times[n])} ({times['fastersom'] / times[n]:.1f}×); {quality(x, maps[n], side)}"
        for n in times
    ]
    row(f"{name} {side}×{side}", *cells)


def batch(options):
    print("Time (lead over fastersom); quantisation error, topographic error.\n")
    header("10 epochs", "ours", "ours, with its widths", "ours, `shortcuts=False`", "fastersom")
    for name, side in harness.selected(options, CASES):
        batch_row(name, harness.features(options, name), side)


def complete(options):
    """The peers with all the features are slow, so this uses 10,000 rows."""
    x, side = harness.features(options, "protein")[:10_000], 30
    sigma = fastersom_schedule(side)[0]

    def by_torchsom():
        model = torchsom.SOM(
            side,
            side,
            x.shape[1],
            epochs=EPOCHS,
            batch_size=1024,
            sigma=sigma,
            device="cpu",
            random_seed=0,
        )
        with contextlib.redirect_stderr(io.StringIO()):
            model.initialize_weights(torch.as_tensor(x), mode="pca")
            model.fit(torch.as_tensor(x))
        return model.weights.detach()

    def by_minisom():
        model = minisom.MiniSom(
            side,
            side,
            x.shape[1],
            sigma=sigma,
            sigma_decay_function="linear_decay_to_one",
            random_seed=0,
        )
        model.pca_weights_init(x)
        model.train_batch_offline(x, EPOCHS)
        return model.get_weights()

    fits = {"ours": lambda: SOM((side, side), epochs=EPOCHS, seed=0).fit(x).centers}
    fits |= {"torchsom": by_torchsom} if torchsom else {}
    fits |= {"MiniSom": by_minisom} if minisom else {}
    times, maps = race(fits, enough_seconds=3)
    header("10,000 rows of protein, 30×30", "time", "quantisation, topographic error")
    for name in fits:
        row(name, duration(times[name]), quality(x, maps[name], side))


def one_row_race(side, features):
    x = torch.randn(5000, features, dtype=torch.float64)
    model = SOM((side, side), algorithm="online", batch_size=1, epochs=1, init="random")
    peer = minisom.MiniSom(side, side, features, sigma=side / 4)
    return race(
        {
            "ours": lambda: model.fit(x),
            "MiniSom": lambda: peer.train(x.numpy(), len(x), random_order=True),
        },
        enough_seconds=2,
    )[0]


def one_row(options):
    header("5,000 one-row steps", "ours", "MiniSom", "lead")
    for side, features in [(5, 2), (10, 4), (30, 9), (20, 100)]:
        times = one_row_race(side, features)
        row(f"{side}×{side}, D = {features}", *map(duration, times.values()), f"{lead(times):.2f}×")


def defaults(options):
    squares = [torch.rand(5000, 2, generator=torch.Generator().manual_seed(s)) for s in range(10)]
    errors = [SOM((20, 20), seed=s).fit(x).topographic_error(x) for s, x in enumerate(squares)]
    print(f"20×20 on a uniform square: topographic error at most {max(errors):.2%} in ten seeds")
    data = harness.dataset(options, "hepta")
    som = SOM((20, 20)).fit(data["X"])
    heights = som.u_matrix().numpy()
    valleys = ndimage.label(heights < heights.mean())[0].ravel()[som.labels.numpy()]
    homes = {np.bincount(valleys[data["y"] == label]).argmax() for label in np.unique(data["y"])}
    print(f"hepta: its 7 clusters lie in {len(homes - {0})} separate valleys of the U-matrix")


def memory(options):
    x = torch.randn(1_000_000, 16)
    peak = harness.peak_megabytes(lambda: SOM((100, 100), epochs=3).fit(x).topographic_error(x))
    print(f"1,000,000 × 16 on 100×100: {peak:.0f} MB beyond the data")


if __name__ == "__main__":
    torch.manual_seed(0)
    harness.run(
        __doc__, memory=memory, defaults=defaults, batch=batch, complete=complete, one_row=one_row
    )
