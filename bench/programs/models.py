"""Whole models with random weights. Attention gets no mask, so that PyTorch's fused kernels serve the peers."""

from typing import Any

import torch
import torchvision
import transformers
from program import BF16, Program, activation, channels_last, program, size
from torch import Tensor
from torch.nn import Module
from transformers.integrations.sdpa_attention import sdpa_attention_forward

transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)


class First(Module):
    """A model's first output."""

    def __init__(self, model: Module, **options: object) -> None:
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x: Tensor) -> Any:
        return self.model(x, **self.options)[0]


def inference(model: Module) -> Any:
    return model.to(BF16).eval().requires_grad_(False)


def vision(model: Any) -> Program:
    # As initialised, batch norms do nothing and ConvNeXt's blocks are scaled to nothing, which would hide faults.
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.data.uniform_(0.5, 1)
            layer.get_buffer("running_var").uniform_(0.5, 1.5)
            layer.bias.data.normal_(0, 0.1)
            layer.get_buffer("running_mean").normal_(0, 0.1)
        if hasattr(layer, "layer_scale"):
            layer.layer_scale.data.uniform_(0.1, 0.5)
    images = channels_last(activation(*size((64, 3, 224, 224), (1, 3, 32, 32))))
    return Program(inference(model).to(memory_format=torch.channels_last), (images,))


def tokens(*shape: int) -> tuple[Tensor]:
    return (torch.randint(100, shape),)


@program
def resnet50() -> Program:
    return vision(torchvision.models.resnet50())


@program
def convnext() -> Program:
    return vision(torchvision.models.convnext_tiny())


@program
def bert() -> Program:
    small = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 100}
    config = transformers.BertConfig(attn_implementation="unmasked", **size({}, small))
    return Program(
        inference(First(transformers.BertModel(config, add_pooling_layer=False))), tokens(*size((32, 128), (2, 8)))
    )


@program
def llama_prefill() -> Program:
    hidden, layers, vocabulary = size((2048, 16, 128256), (64, 1, 100))
    config = transformers.LlamaConfig(
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        num_hidden_layers=layers,
        vocab_size=vocabulary,
        num_attention_heads=32,
        num_key_value_heads=8,
        attn_implementation="unmasked",
    )
    length = size(2048, 8)
    return Program(
        inference(First(transformers.LlamaModel(config), use_cache=False)),
        tokens(1, length),
        flops=layers * length * hidden * (29 * hidden + 2 * length),
    )


@program
def gpt2_step() -> Program:
    small = {"n_embd": 24, "n_layer": 1, "vocab_size": 100}
    config = transformers.GPT2Config(
        attn_implementation="unmasked", attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, **size({}, small)
    )
    return Program(
        First(transformers.GPT2Model(config), use_cache=False).to(BF16), tokens(*size((8, 1024), (2, 8))), train=True
    )
