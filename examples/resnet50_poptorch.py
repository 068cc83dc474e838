"""Runs a pretrained ResNet-50 through poptorch, and compares its logits with PyTorch's.

Needs torch and transformers; the weights come from the Hugging Face hub.
"""

import sys

import torch
from transformers import ResNetForImageClassification

import poptorch

model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
images = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))

logits = poptorch.inferenceModel(model)(images).logits

with torch.no_grad():
    expected = model(images).logits
error = float((logits - expected).norm() / expected.norm())
print(f"The noise looks most like: {model.config.id2label[int(logits.argmax())]}")
print(f"Relative error against PyTorch: {error:.1e}")
sys.exit(0 if error < 1e-4 else "The error should be under 1e-4.")
