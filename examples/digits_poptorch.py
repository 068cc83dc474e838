"""Train a convolutional network on scikit-learn's handwritten digits, with poptorch."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from tqdm import trange

import poptorch

BATCH, HELD_OUT, EPOCHS = 32, 357, 20


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(0.25),
            nn.Linear(32 * 4 * 4, 10),
        )

    def forward(self, images, labels=None):
        scores = self.layers(images)
        if labels is None:
            return scores.argmax(dim=1)
        return nn.functional.cross_entropy(scores, labels)


def train(model, images, labels):
    """Each call of the training model is a whole epoch."""
    options = poptorch.Options().deviceIterations(len(images) // BATCH)
    options.outputMode(poptorch.OutputMode.All)
    dataset = torch.utils.data.TensorDataset(images, labels)
    loader = poptorch.DataLoader(options, dataset, BATCH, shuffle=True)
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=0.01)
    trainer = poptorch.trainingModel(model, options, optimizer)
    trainer.compile(*next(iter(loader)))
    for epoch in (progress := trange(EPOCHS, desc="Training", unit="epoch")):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - epoch / EPOCHS)
        trainer.setOptimizer(optimizer)
        for batch in loader:
            progress.set_postfix(loss=f"{trainer(*batch).mean():.4f}")


def main():
    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.images))
    images = torch.tensor(digits.images / 16, dtype=torch.float32)[order, None]
    labels = torch.tensor(digits.target)[order]

    model = Network()
    train(model, images[HELD_OUT:], labels[HELD_OUT:])
    guesses = poptorch.inferenceModel(model.eval())(images[:HELD_OUT])
    accuracy = (guesses == labels[:HELD_OUT]).float().mean()
    print(f"Accuracy on {HELD_OUT} held-out digits: {accuracy:.1%}")
    return 0 if accuracy >= 0.97 else "Expected at least 97%."


if __name__ == "__main__":
    raise SystemExit(main())
