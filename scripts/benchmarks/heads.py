"""An RBF head with default settings beside a linear head, behind an MLP encoder on digits."""

import harness
import torch
from harness import header, row
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from rbf_torch import RBFNetwork

EPOCHS, BATCH_ROWS, CENTERS = 40, 64, 64


def accuracy(kind, size, seed):
    pixels, digits = load_digits(return_X_y=True)
    parts = train_test_split(
        torch.tensor(pixels / 16).float(), torch.tensor(digits), random_state=0
    )
    x, x_test, y, y_test = parts
    torch.manual_seed(seed)
    encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, size))
    head = nn.Linear(size, 10) if kind == "linear" else RBFNetwork(size, CENTERS, 10)
    if kind == "from data":
        head.init_from_data(encoder(x))
    model = nn.Sequential(encoder, head)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)
    # At a constant rate, the last few batches move either head by a point or more.
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(x)).split(BATCH_ROWS):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        schedule.step()
    return 100 * float((model(x_test).argmax(1) == y_test).float().mean())


def heads(options):
    kinds = ("linear", "default", "from data")
    header("embedding", "linear head", "RBF head", "RBF head after `init_from_data`")
    for size in harness.selected(options, [16, 64, 256, 1024]):
        row(size, *(", ".join(f"{accuracy(k, size, s):.1f}" for s in range(3)) for k in kinds))


if __name__ == "__main__":
    harness.run(__doc__, heads=heads)
