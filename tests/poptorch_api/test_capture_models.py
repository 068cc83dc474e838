"""Unchanged library models, in small random configurations, against PyTorch."""

import functools

import pytest
import torch
from torch import nn

import poptorch
from torch_compare import assert_same, check_training

transformers = pytest.importorskip("transformers")
vision = pytest.importorskip("torchvision.models")

LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
ENCODER = LAYERS | {"intermediate_size": 24, "hidden_dropout_prob": 0.0}
ENCODER |= {"attention_probs_dropout_prob": 0.0}


class Results(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **inputs):
        results = self.model(**inputs)
        return [results[key] for key in ("loss", "logits", "last_hidden_state") if key in results]


def text(kind, **config):
    model = getattr(transformers, kind)
    ids, mask = torch.randint(1, 30, (2, 6)), torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return Results(model(model.config_class(vocab_size=30, **config))), inputs


def vit():
    config = transformers.ViTConfig(image_size=8, patch_size=4, **ENCODER)
    model = transformers.ViTForImageClassification(config)
    return Results(model), {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.tensor([0, 1])}


def whisper():
    sizes = {"d_model": 16, "encoder_layers": 2, "encoder_attention_heads": 2, "num_mel_bins": 4}
    config = transformers.WhisperConfig(encoder_ffn_dim=24, max_source_positions=5, **sizes)
    model = transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
    return Results(model), {"input_features": torch.randn(2, 4, 10)}


def images(model):
    return model, {"x": torch.randn(3, 3, 32, 32)}


def resnet():
    model = vision.ResNet(vision.resnet.Bottleneck, [1, 1, 1, 1], 5, width_per_group=4)
    model.layer3 = model.layer4 = nn.Identity()
    model.fc = nn.Linear(512, 5)
    return images(model)


def mobilenet():
    block = functools.partial(vision.mobilenetv3.InvertedResidualConfig, dilation=1, width_mult=1)
    blocks = [block(8, 3, 16, 8, True, "RE", 1), block(8, 5, 16, 16, True, "HS", 2)]
    return images(vision.MobileNetV3(blocks, 16, 5, dropout=0.0))


def efficientnet():
    kinds = vision.efficientnet
    blocks = [kinds.FusedMBConvConfig(2, 3, 1, 8, 8, 1), kinds.MBConvConfig(2, 5, 2, 8, 16, 2)]
    return images(vision.EfficientNet(blocks, 0.0, 0.0, 5))


def convnext():
    blocks = [vision.convnext.CNBlockConfig(8, 16, 1), vision.convnext.CNBlockConfig(16, None, 2)]
    return images(vision.ConvNeXt(blocks, layer_scale=0.5, num_classes=5))


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.lstm, self.head = nn.Embedding(30, 8), nn.LSTM(8, 8, 2), nn.Linear(8, 30)
        self.head.weight = self.table.weight

    def forward(self, ids):
        states, last = self.lstm(self.table(ids[:-1]))
        return nn.functional.cross_entropy(self.head(states).flatten(0, 1), ids[1:].flatten()), last


MODELS = {
    "bert": lambda: text("BertForMaskedLM", **ENCODER),
    "gpt2": lambda: text("GPT2LMHeadModel", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **LAYERS),
    "t5": lambda: text(
        "T5ForConditionalGeneration",
        d_model=16,
        d_kv=8,
        d_ff=24,
        num_layers=2,
        num_heads=2,
        dropout_rate=0.0,
        decoder_start_token_id=0,
    ),
    "llama": lambda: text(
        "LlamaForCausalLM", intermediate_size=24, num_key_value_heads=1, **LAYERS
    ),
    "vit": vit,
    "whisper": whisper,
    "resnet": resnet,
    "mobilenet": mobilenet,
    "efficientnet": efficientnet,
    "convnext": convnext,
    "lstm": lambda: (LanguageModel(), {"ids": torch.randint(30, (7, 2))}),
}


@pytest.mark.parametrize("name", MODELS)
def test_inference(name, reference):
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    assert_same(poptorch.inferenceModel(model.eval())(**inputs), model(**inputs), 1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_one_training_step(name):
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    check_training(model, **inputs)
