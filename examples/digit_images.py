"""Learn handwritten digits as 8 × 8 images, given their class, and draw new ones.

python examples/digit_images.py digits.png

The data is scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak 1998).
"""

import argparse

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor

import fastflow as ff

LEVELS, TEST_ROWS, COLUMNS = 17, 300, 12


def plot(path: str, panels: dict[str, Tensor]) -> None:
    """Draw each set of images, of shape (columns, classes, 1, 8, 8), with one class a row."""
    figure = Figure(figsize=(11, 4.9), layout="constrained")
    for ax, (title, images) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        tiles = F.pad(images.squeeze(2).cpu(), (1, 1, 1, 1))
        grid = tiles.permute(1, 2, 0, 3).flatten(2).flatten(0, 1)
        ax.imshow(grid.numpy(), cmap="gray_r")
        ax.set(title=title, xticks=[], yticks=[])
    figure.savefig(path, dpi=120)


def main(path: str, epochs: int = 100) -> float:
    torch.manual_seed(0)
    digits = load_digits()
    images, classes = torch.tensor(digits.images), torch.tensor(digits.target)
    labels = F.one_hot(classes).float()
    test, train = torch.randperm(len(images)).tensor_split([TEST_ROWS])

    device = "cuda" if torch.cuda.is_available() else "cpu"
    flow = ff.ImageFlow((1, 8, 8), context=10, levels=LEVELS, layers=4, hidden=(32, 32)).to(device)
    ff.fit(flow, images[train], labels[train], epochs=epochs)
    with torch.no_grad():
        bits = flow.bits_per_dim(images[test].to(device), labels[test].to(device)).mean().item()
    print(f"{bits:.2f} bits per pixel on held-out digits")

    real = torch.stack([images[classes == digit][:COLUMNS, None] for digit in range(10)], 1)
    samples = flow.quantize(flow.sample(COLUMNS, torch.eye(10, device=device)))
    plot(path, {"Data": real, f"Samples ({bits:.2f} bits per pixel)": samples})
    return bits


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?", default="digits.png", help="where to save the samples")
    parser.add_argument("--epochs", type=int, default=100, help="the most passes over the data")
    main(**vars(parser.parse_args()))
