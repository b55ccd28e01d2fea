"""Trains a small convolutional network on scikit-learn's handwritten digits.

    pip install torch scikit-learn tqdm
    roundelrun -np 2 python examples/digits.py

The numbered lines are all that differs from a script for one process. The images are the UCI
"Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import tqdm

import roundel.torch as hvd

BATCH_SIZE = 64  # Of all ranks together.


def load() -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Training images and labels, and then the held-out fifth."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(digits.target)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    held_out, training = order.tensor_split([len(order) // 5])
    return images[training], labels[training], images[held_out], labels[held_out]


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


def my_share(batch: Tensor) -> Tensor:
    return batch.tensor_split(hvd.size())[hvd.rank()]


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a classifier of handwritten digits.")
    parser.add_argument("--epochs", type=int, default=20)
    epochs = parser.parse_args().epochs

    hvd.init()  # 1. Connect to the other ranks.
    images, labels, test_images, test_labels = load()
    torch.manual_seed(0)
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())  # 2. Average.
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)  # 3. Start from the same weights.

    shuffling = torch.Generator().manual_seed(1)
    progress = tqdm(range(epochs), desc="training", unit="epoch", disable=hvd.rank() != 0)
    for _ in progress:
        total_loss = torch.zeros(())
        for batch in torch.randperm(len(labels), generator=shuffling).split(BATCH_SIZE):
            mine = my_share(batch)  # 4. Take this rank's part of the data.
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[mine]), labels[mine], reduction="sum")
            # Weighted so that the average over the ranks is the batch's mean, however it divides.
            (loss * hvd.size() / len(batch)).backward()
            optimizer.step()
            total_loss += loss.detach()
        progress.set_postfix(loss=f"{hvd.allreduce(total_loss, op=hvd.Sum) / len(labels):.4f}")

    with torch.no_grad():
        hits = model(my_share(test_images)).argmax(1) == my_share(test_labels)
    accuracy = hvd.allgather(hits).float().mean()  # 5. Combine the results.
    if hvd.rank() == 0:
        print(
            f"accuracy on {len(test_labels)} held-out images: {accuracy:.1%} ({hvd.size()} ranks)"
        )


if __name__ == "__main__":
    main()
