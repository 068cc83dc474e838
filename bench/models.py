"""What the benchmark runs: real architectures with seeded random weights, in float32."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torchvision
import transformers
from torch import Tensor, nn


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]  # Of one sample. Token ids if it has one axis of at most 512.
    batches: tuple[int, ...]
    classes: int = 0  # If set, a step trains on a cross-entropy loss with AdamW.

    def sample(self, batch: int) -> tuple[Tensor, ...]:
        is_text = len(self.shape) == 1 and self.shape[0] <= 512
        size = (batch, *self.shape)
        x = torch.randint(1, 30000, size) if is_text else torch.randn(size)
        return (x, torch.randint(self.classes, (batch,))) if self.classes else (x,)


class Step(nn.Module):
    """Gives a model's first output, or its loss if there are labels."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        y = self.model(x)
        y = y if isinstance(y, Tensor) else y[0]
        return y if labels is None else nn.functional.cross_entropy(y, labels)


def double_convolution(before: int, after: int) -> nn.Module:
    return nn.Sequential(
        *(
            layer
            for width in (before, after)
            for layer in (nn.Conv2d(width, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU())
        )
    )


class UNet(nn.Module):
    def __init__(self, before: int = 3, width: int = 32, depth: int = 3) -> None:
        super().__init__()
        self.down = double_convolution(before, width)
        self.inner = UNet(width, 2 * width, depth - 1) if depth else None
        if self.inner:
            self.enlarge = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
            self.up = double_convolution(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        if not self.inner:
            return x
        return self.up(torch.cat([x, self.enlarge(self.inner(nn.functional.max_pool2d(x, 2)))], 1))


def mlp() -> nn.Module:
    sizes = [(784, 256), (256, 128), (128, 10)]
    return nn.Sequential(*[part for size in sizes for part in (nn.Linear(*size), nn.GELU())][:-1])


def bert() -> nn.Module:
    return transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)


def minilm() -> nn.Module:
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return transformers.BertForSequenceClassification(
        transformers.BertConfig(**sizes, **no_dropout)
    )


def vit() -> nn.Module:
    return transformers.ViTForImageClassification(transformers.ViTConfig())


def distilgpt2() -> nn.Module:
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False))


IMAGE = 3, 224, 224
CASES = {
    "mlp": Case(mlp, (784,), (1, 64)),
    "mobilenet-v2": Case(torchvision.models.mobilenet_v2, IMAGE, (1, 8)),
    "resnet50": Case(torchvision.models.resnet50, IMAGE, (1, 4)),
    "unet": Case(lambda: nn.Sequential(UNet(), nn.Conv2d(32, 2, 1)), (3, 128, 128), (1,)),
    "bert-base": Case(bert, (128,), (1, 4)),
    "vit-base": Case(vit, IMAGE, (1,)),
    "distilgpt2": Case(distilgpt2, (512,), (1,)),
    "mlp-train": Case(mlp, (784,), (32, 256), 10),
    "resnet18-train": Case(torchvision.models.resnet18, IMAGE, (8, 2), 1000),
    "minilm-train": Case(minilm, (128,), (8, 2), 2),
}
