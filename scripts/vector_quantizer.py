"""Train an autoencoder of digits through a codebook (van den Oord et al., 2017, "Neural discrete
representation learning").

The codebook follows the encoder by moving averages, and reseeds the codes that fall out of use.
The gradient passes straight through the quantisation.
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

from rbf_torch import OnlineKMeans

TOKEN_COUNT, CODE_SIZE, CODE_COUNT, COMMITMENT_WEIGHT = 4, 4, 64, 0.25


class VectorQuantizer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        codes = torch.randn(CODE_COUNT, CODE_SIZE)
        self.codebook = OnlineKMeans.from_centers(codes, decay=0.9, min_cluster_weight=1)

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the quantised rows and their commitment loss."""
        quantized = self.codebook.centers[self.codebook(z)]
        if self.training:
            self.codebook.partial_fit(z)
        return z + (quantized - z).detach(), F.mse_loss(z, quantized)


def make_mlp(in_features: int, out_features: int) -> nn.Module:
    return nn.Sequential(nn.Linear(in_features, 128), nn.ReLU(), nn.Linear(128, out_features))


def main() -> None:
    torch.manual_seed(0)
    images = torch.as_tensor(load_digits().data).float() / 16
    training_images, test_images = images[:1500], images[1500:]
    latent_size = TOKEN_COUNT * CODE_SIZE
    encoder = nn.Sequential(make_mlp(64, latent_size), nn.Unflatten(1, (TOKEN_COUNT, CODE_SIZE)))
    quantizer, decoder = VectorQuantizer(), nn.Sequential(nn.Flatten(), make_mlp(latent_size, 64))
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 3e-3)
    for _ in range(400):
        x = training_images[torch.randint(len(training_images), (128,))]
        quantized, commitment = quantizer(encoder(x))
        optimizer.zero_grad()
        (F.mse_loss(decoder(quantized), x) + COMMITMENT_WEIGHT * commitment).backward()
        optimizer.step()
    z = encoder(test_images)
    error = F.mse_loss(decoder(quantizer.eval()(z)[0]), test_images) / test_images.var(0).mean()
    print(f"codes in use: {len(quantizer.codebook(z).unique())} of {CODE_COUNT}")
    print(f"squared error on new images, over their variance: {error:.3f}")


if __name__ == "__main__":
    main()
