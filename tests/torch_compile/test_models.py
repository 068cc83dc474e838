"""Twenty steps of real architectures, with nothing left to PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn
from torch.testing import assert_close

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}


def texts():
    ids = torch.randint(1, 50, (3, int(torch.randint(5, 20, ()))))
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids}


def bert():
    dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(**SIZES, **dropouts, num_attention_heads=2)
    return transformers.BertForMaskedLM(config), lambda call: call(**texts()).loss


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def llama_with_lora():
    config = transformers.LlamaConfig(**SIZES, num_attention_heads=4, num_key_value_heads=2)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for attention in (layer.self_attn for layer in model.model.layers):
        attention.q_proj, attention.v_proj = LoRA(attention.q_proj), LoRA(attention.v_proj)
    return model, lambda call: call(**texts()).loss


def resnet():
    model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], 5)
    model.layer3 = model.layer4 = nn.Identity()
    model.fc = nn.Linear(128, 5)
    return model, lambda call: F.cross_entropy(call(torch.randn(4, 3, 24, 24)), torch.arange(4))


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(4, n), nn.SiLU(), nn.Conv2d(n, after, 3, padding=1))
            for n in (before, after)
        )
        self.time, self.skip = nn.Linear(16, after), nn.Conv2d(before, after, 1)

    def forward(self, x, time):
        return self.second(self.first(x) + self.time(time)[..., None, None]) + self.skip(x)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 3, 3, padding=1)
        self.down, self.middle, self.up = Block(8, 8), Block(16, 16), Block(24, 8)
        self.halve = nn.Conv2d(8, 16, 3, 2, 1)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, x, steps):
        angles = steps[:, None] * torch.exp(-torch.arange(8.0))
        time = torch.cat([angles.sin(), angles.cos()], 1)
        skipped = self.down(self.enter(x), time)
        h = self.middle(self.halve(skipped), time)
        tokens = h.flatten(2).mT
        h = h + self.attention(tokens, tokens, tokens, need_weights=False)[0].mT.reshape(h.shape)
        h = torch.cat([F.interpolate(h, scale_factor=2.0), skipped], 1)
        return self.leave(self.up(h, time))


def unet():
    def loss(call):
        noise = torch.randn(2, 3, 12, 12)
        return F.mse_loss(call(noise + 1, torch.randint(100, (2,))), noise)

    return UNet(), loss


@pytest.mark.parametrize("make", [bert, llama_with_lora, resnet, unet])
def test_twenty_steps(make, left):
    model, loss_of = make()
    found = []
    for each in copy.deepcopy(model), model:
        torch.manual_seed(1)
        call = torch.compile(each, backend="tremula") if found else each
        optimizer, losses = torch.optim.SGD(each.parameters(), 0.003, momentum=0.5), []
        for _ in range(20):
            optimizer.zero_grad()
            losses.append(loss_of(call))
            losses[-1].backward()
            optimizer.step()
        found.append((losses, each.state_dict()))
    assert_close(found[1], found[0], rtol=2e-3, atol=2e-3 if make is resnet else 1e-5)
    assert not left()


@pytest.mark.parametrize("is_training", [False, True])
def test_pytorchs_own_encoder(is_training, left):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).train(is_training)
    call = torch.compile(model, backend="tremula")
    for length in (5, 7, 9):
        x, padding = torch.randn(2, length, 16), torch.arange(length) > torch.tensor([[3], [99]])
        with torch.set_grad_enabled(is_training):
            results = [each(x, src_key_padding_mask=padding) for each in (call, model)]
        assert_close(*results, rtol=1e-4, atol=1e-5)
    assert not left()
