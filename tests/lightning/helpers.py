import torch
from pytorch_lightning import Trainer
from torch.utils.data import DataLoader, TensorDataset

NOISE = 0.05


def trainer(**options):
    quiet = {
        "accelerator": "cpu",
        "max_epochs": -1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return Trainer(**quiet | options)


def loader(*tensors, batch_size=64, **options):
    return DataLoader(TensorDataset(*tensors), batch_size, **options)


def wave(n, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    x = torch.rand(n, 2, generator=generator, dtype=dtype) * 4 - 2
    noise = NOISE * torch.randn(n, generator=generator, dtype=dtype)
    return x, torch.sin(2 * x[:, 0]) + x[:, 1] + noise


def blobs(n, seed=0):
    index = torch.arange(n) % 3
    noise = torch.randn(n, 2, generator=torch.Generator().manual_seed(seed))
    return torch.tensor([[0.0, 0], [10, 0], [0, 10]])[index] + noise, index


def rmse(model, dtype=torch.float32):
    x, y = wave(500, seed=9, dtype=dtype)
    with torch.no_grad():
        return float((model(x)[:, 0] - y).square().mean().sqrt())


def same_state(one, other):
    one, other = one.state_dict(), other.state_dict()
    return one.keys() == other.keys() and all(torch.equal(one[k], other[k]) for k in one)
