"""Continues a sentence with distilgpt2 through poptorch, and compares its logits with PyTorch's.

Needs torch and transformers; the weights come from the Hugging Face hub.
"""

import sys

import torch
from transformers import AutoTokenizer, GPT2LMHeadModel

import poptorch

NAME, LENGTH = "distilbert/distilgpt2", 24
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = GPT2LMHeadModel.from_pretrained(NAME, use_cache=False).eval()
compiled = poptorch.inferenceModel(model)

# Shapes are fixed, so the text grows inside a padded row. No token attends to those after it.
prompt = tokenizer("The best thing about a compiler is", return_tensors="pt").input_ids
ids = torch.nn.functional.pad(prompt, (0, LENGTH - prompt.shape[1]))
for position in range(prompt.shape[1], LENGTH):
    ids[0, position] = compiled(ids).logits[0, position - 1].argmax()
print(tokenizer.decode(ids[0]))

with torch.no_grad():
    expected = model(ids).logits
error = float((compiled(ids).logits - expected).norm() / expected.norm())
print(f"Relative error against PyTorch: {error:.1e}")
sys.exit(0 if error < 1e-4 else "The error should be under 1e-4.")
