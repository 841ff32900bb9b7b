"""A small CNN with an RBF head, trained on scikit-learn's digits under Lightning."""

import argparse

import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule, Trainer, seed_everything
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from rbf_torch import RBFNetwork
from rbf_torch.lightning import InitFromData


class Digits(LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(16 * 4 * 4, 32),
        )
        self.head = RBFNetwork(32, n_centers=40, out_features=10)

    def forward(self, images):
        return self.head(self.encoder(images))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return F.cross_entropy(self(images), labels)

    def test_step(self, batch, batch_idx):
        images, labels = batch
        self.log("accuracy", (self(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    epochs = parser.parse_args().epochs
    seed_everything(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    training, held_out = random_split(
        TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2]
    )

    # The head's centres start among the untrained encoder's outputs, and its weights are solved.
    trainer = Trainer(
        max_epochs=epochs,
        devices=1,
        callbacks=[InitFromData(solve=True)],
        logger=False,
        enable_checkpointing=False,
    )
    model = Digits()
    trainer.fit(model, DataLoader(training, 64, shuffle=True))
    (scores,) = trainer.test(model, DataLoader(held_out, 256), verbose=False)
    print(f"Held-out accuracy: {scores['accuracy']:.2%}")


if __name__ == "__main__":
    main()
