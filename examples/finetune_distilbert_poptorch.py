"""Fine-tune all of DistilBERT to tell questions from statements, with poptorch.

Dropout is off, so that the losses can be compared with PyTorch's. Needs transformers.
"""

import copy

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import poptorch

NAME, STEPS, LEARNING_RATE = "distilbert/distilbert-base-uncased", 20, 2e-5
QUESTIONS = ["where is the station", "who wrote this", "is it raining", "how old is the bridge"]
STATEMENTS = ["the station is near", "she wrote this", "it is raining", "the bridge is old"]


def pytorch_losses(model, batch):
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        yield loss.item()


def main():
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    batch = dict(tokenizer(QUESTIONS + STATEMENTS, padding=True, return_tensors="pt"))
    batch["labels"] = torch.tensor([1] * len(QUESTIONS) + [0] * len(STATEMENTS))
    batch.pop("token_type_ids", None)
    model = AutoModelForSequenceClassification.from_pretrained(
        NAME, dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0
    ).train()
    expected = list(pytorch_losses(copy.deepcopy(model), batch))

    optimizer = poptorch.optim.AdamW(model.parameters(), LEARNING_RATE)
    trainer, losses = poptorch.trainingModel(model, optimizer=optimizer), []
    for step in range(STEPS):
        losses.append(trainer(**batch).loss.item())
        print(f"step {step:2}  loss {losses[-1]:.5f}  PyTorch {expected[step]:.5f}")
    error = max(abs(ours - theirs) for ours, theirs in zip(losses, expected, strict=True))
    print(f"Largest difference: {error:.1e}")
    return 0 if error < 1e-3 and losses[-1] < losses[0] else "Expected PyTorch's falling losses."


if __name__ == "__main__":
    raise SystemExit(main())
