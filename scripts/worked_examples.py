"""Print the lectures' examples A to D beside their right values, and draw the lectures' pictures.

python scripts/worked_examples.py --output outputs
"""

import argparse
import math
from pathlib import Path

import torch
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from torch import Tensor

from rbf_torch import SOM, KMeans, OnlineKMeans, RBFNetwork, plots

CURVE_X = torch.arange(1, 11, dtype=torch.float64)[:, None] / 10
CURVE_Y = torch.sin(2 * math.pi * CURVE_X)
ROWS = torch.tensor(
    [
        [0.5, 0.4, 0.6, 0.6, 0.8, 0.2, 0.1, 0.9, 0.8, 0.3],
        [0.7, 0.5, 0.6, 0.4, 0.6, 0.8, 0.7, 0.3, 0.1, 0.1],
    ],
    dtype=torch.float64,
).T
SIGNS = torch.tensor([-1.0] * 5 + [1.0] * 5, dtype=torch.float64)
START = ROWS[[0, 3, 5, 7]]
PASSES = 50

RIGHT_A = [-3083.3, 8903.8, -8892.6, 3071.6]
RIGHT_B = [-70.5912, -37.4476, 63.3062, 52.7027]
RIGHT_C_ONLINE = [0.5883, 0.5573, 0.3533, 0.1533, 0.1490, 0.7490, 0.8490, 0.1980]
RIGHT_C_BATCH = [0.58, 0.56, 0.30, 0.10, 0.15, 0.75, 0.85, 0.20]
RIGHT_C_INERTIA = [0.175]
RIGHT_D = [-69.6812, -16.5973, 43.1749, 49.7755]


def solved(centers: Tensor, x: Tensor, y: Tensor, sigma: float = 1.0) -> RBFNetwork:
    network = RBFNetwork.from_centers(centers, sigma=sigma, bias=False)
    network.solve(x, y, ridge=0)
    return network


def online_path() -> Tensor:
    """The centres at the start and after each pass of the one-row rule: `(passes + 1, 4, 2)`."""
    model = OnlineKMeans(4, init=START, lr=0.05, batch_size=1, shuffle=False)
    return torch.stack([START, *(model.partial_fit(ROWS).centers for _ in range(PASSES))])


def show(title: str, computed: Tensor, right: list[float], digits: int = 4) -> None:
    print(title)
    for name, values in (("computed", computed.flatten().tolist()), ("right", right)):
        print(f"  {name:<8}", *(f"{value:9.{digits}f}" for value in values))


def show_classifier(title: str, network: RBFNetwork, right: list[float]) -> None:
    show(title, network.linear.weight, right)
    print(f"  signs that match: {int((network(ROWS)[:, 0].sign() == SIGNS).sum())} of {len(ROWS)}")


def draw_bumps() -> Axes:
    """The same three centres under different weights, and then moved."""
    cases = [((2, 5, 8), (1, 1, 1)), ((2, 5, 8), (1, -0.5, 2)), ((2, 4, 8), (1, 1, 1))]
    _, axes = plt.subplots(1, 3, figsize=(12, 3.4), sharey=True, layout="constrained")
    for ax, (centers, weights) in zip(axes, cases):
        network = RBFNetwork.from_centers([[c] for c in centers], sigma=1.0, bias=False)
        network.linear.weight.data[0] = torch.tensor(weights)
        plots.curve(network, [-1, 11], ax=ax).set_title(f"centres {centers}, weights {weights}")
    return axes[0]


def draw_boundaries(networks: dict[str, RBFNetwork]) -> Axes:
    _, axes = plt.subplots(1, 2, figsize=(10, 4.2), layout="constrained")
    for ax, (title, network) in zip(axes, networks.items()):
        plots.decision_regions(network, ROWS, SIGNS, ["−1", "+1"], ax=ax)
        ax.set(title=title, xlabel="x1", ylabel="x2")
    return axes[0]


def draw_paths(path: Tensor, final: OnlineKMeans) -> Axes:
    ax = plots.clusters(final, ROWS)
    ax.plot(path[..., 0], path[..., 1], color="0.3", marker=".", markersize=3, linewidth=0.8)
    ax.set(title=f"C. Online centres over {PASSES} passes", xlabel="x1", ylabel="x2")
    return ax


def draw_unfolding() -> Axes:
    """A map that learns one row at a time, from small random weights."""
    steps, rows_per_step, shown = 200, 20, (1, 5, 40, 200)
    radius, angle = torch.rand(2, steps * rows_per_step)
    x = torch.view_as_real(torch.polar(radius.sqrt(), 2 * math.pi * angle))
    options = {"algorithm": "online", "batch_size": 1, "init": "random", "seed": 0}
    som = SOM((10, 10), epochs=steps, sigma=(4.0, 0.6), lr=(0.1, 0.1), **options)
    _, axes = plt.subplots(1, 4, figsize=(12, 3.2), sharex=True, sharey=True, layout="constrained")
    for step, batch in enumerate(x.split(rows_per_step), 1):
        som.partial_fit(batch)
        if step in shown:
            ax = plots.lattice(som, x[:1500], ax=axes[shown.index(step)])
            ax.set_title(f"after {step * rows_per_step:,} rows")
            ax.set_axis_off()
    return axes[0]


def draw_overview() -> Axes:
    """A regression, a classifier and a map, on data with more to show than ten rows."""
    spacing = {"wspace": 0.06}
    _, axes = plt.subplots(1, 3, figsize=(10.5, 3.1), layout="constrained", gridspec_kw=spacing)
    x = torch.linspace(0, 10, 60)[:, None]
    y = x.sin() + 0.6 * (0.45 * x).cos() + 0.1 * torch.randn_like(x)
    plots.curve(solved(torch.linspace(0.5, 9.5, 10)[:, None], x, y, 0.65), x, y, ax=axes[0])

    arm, radius = torch.arange(240) % 3, torch.linspace(0.15, 1, 240)
    angle = 2 * math.pi * arm / 3 + 4 * radius + 0.17 * torch.randn(240)
    x = torch.view_as_real(torch.polar(radius, angle))
    network = RBFNetwork(2, 24, 3, sigma=0.3).init_from_data(x, seed=0)
    network.solve(x, torch.eye(3)[arm])
    plots.decision_regions(network, x, arm, ax=axes[1]).get_legend().remove()

    x = 3 * torch.eye(6).repeat(300, 1) + 0.4 * torch.randn(1800, 6)
    plots.u_matrix(SOM((16, 15), topology="hexagonal", seed=0).fit(x), ax=axes[2])
    for ax, title in zip(axes, ("Regression", "Classification", "Self-organising map")):
        ax.set(title=title, xticks=[], yticks=[], xlabel="", ylabel="")
    return axes[0]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=Path("outputs"), help="folder for pictures")
    folder = parser.parse_args(arguments).output
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output must be a folder that can be written to: {error}")
    torch.manual_seed(0)

    a = solved(CURVE_X[[1, 3, 5, 7]], CURVE_X, CURVE_Y)
    show("A. Curve fit: weights", a.linear.weight, RIGHT_A, digits=1)
    b = solved(START, ROWS, SIGNS)
    show_classifier("B. Classifier on rows 1, 4, 6 and 8: weights", b, RIGHT_B)
    online = OnlineKMeans(4, init=START, lr=0.05, epochs=PASSES, batch_size=1, shuffle=False)
    show("C. Online K-means: centres", online.fit(ROWS).centers, RIGHT_C_ONLINE)
    batch = KMeans(4, init=START, algorithm="lloyd").fit(ROWS)
    show("C. Batch K-means: centres", batch.centers, RIGHT_C_BATCH)
    show("C. Batch K-means: J", torch.tensor(batch.inertia), RIGHT_C_INERTIA)
    d = solved(online.centers.round(decimals=4), ROWS, SIGNS)
    show_classifier("D. Classifier on the online centres: weights", d, RIGHT_D)
    print("The lectures print the weights of B and D with every sign flipped; these are right.")

    pictures = {
        "bumps": draw_bumps(),
        "curve": plots.curve(a, CURVE_X, CURVE_Y),
        "boundaries": draw_boundaries({"B. Rows as centres": b, "D. Centres by online K-means": d}),
        "paths": draw_paths(online_path(), online),
        "unfolding": draw_unfolding(),
        "overview": draw_overview(),
    }
    for name, ax in pictures.items():
        plots.save(ax, folder / f"{name}.png", dpi=100)
    print(f"Saved {len(pictures)} pictures in {folder}")


if __name__ == "__main__":
    main()
