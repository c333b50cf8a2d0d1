"""ViT Concat as PyTorch users write it, with fpvit's weights."""

import contextlib
import copy
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from fpvit.prints.canvas import BACKGROUND, GREY_PER_DEVIATION

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# (bfloat16 autocast, compiled)
SETTINGS = {
    "float32": (False, False),
    "float32 compiled": (False, True),
    "bfloat16": (True, False),
    "bfloat16 compiled": (True, True),
}
if DEVICE == "cpu" and "bf16" not in Path("/proc/cpuinfo").read_text():
    del SETTINGS["bfloat16 compiled"]  # It would be emulated, and take minutes to compile.
torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")


def _tensor(values):
    return torch.tensor(np.array(values))


def _linear(ours):
    layer = nn.Linear(*ours.kernel.shape)
    layer.load_state_dict({"weight": _tensor(ours.kernel[...]).T, "bias": _tensor(ours.bias[...])})
    return layer


def _norm(ours):
    layer = nn.LayerNorm(ours.scale.shape, eps=ours.epsilon)
    layer.load_state_dict({"weight": _tensor(ours.scale[...]), "bias": _tensor(ours.bias[...])})
    return layer


class Block(nn.Module):
    def __init__(self, ours):
        super().__init__()
        self.heads, self.rows = ours.heads, 1 if ours.class_only else None
        self.attention_norm, self.mlp_norm = _norm(ours.attention_norm), _norm(ours.mlp_norm)
        self.qkv, self.mix = _linear(ours.qkv), _linear(ours.mix)
        self.mlp = nn.Sequential(_linear(ours.expand), nn.GELU("tanh"), _linear(ours.contract))

    def forward(self, tokens):
        qkv = self.qkv(self.attention_norm(tokens)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query[:, :, : self.rows], key, value)
        tokens = tokens[:, : self.rows] + self.mix(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(self.mlp_norm(tokens))


class ViT(nn.Module):
    def __init__(self, ours):
        super().__init__()
        self.patch_px, self.project = ours.config.patch_px, _linear(ours.project)
        self.class_token = nn.Parameter(_tensor(ours.class_token[...]))
        self.positions = nn.Parameter(_tensor(ours.positions[...]))
        self.blocks, self.norm = nn.Sequential(*map(Block, ours.blocks)), _norm(ours.norm)

    def forward(self, image, heat):
        ink = (BACKGROUND - image[..., None].float()) / GREY_PER_DEVIATION
        pixels, side = torch.cat([ink, heat.float() * (5 / 255)], -1), self.patch_px
        patches = pixels.unflatten(2, (-1, side)).unflatten(1, (-1, side)).transpose(2, 3)
        patches = self.project(patches.flatten(3).flatten(1, 2))
        tokens = torch.cat([self.class_token.expand(len(patches), 1, -1), patches], 1)
        return self.norm(self.blocks(tokens + self.positions)[:, 0])


def _autocast(on):
    return torch.autocast(DEVICE, torch.bfloat16) if on else contextlib.nullcontext()


def embedders(network, batch):
    """For each setting, a function that gives the batch's unit vectors."""
    model = ViT(network).to(DEVICE).eval()

    def embedder(bfloat16, compiled):
        forward = torch.compile(model, options={"freezing": True}) if compiled else model

        def embed():
            with torch.no_grad(), _autocast(bfloat16):
                inputs = (torch.from_numpy(batch[name]).to(DEVICE) for name in ("image", "map"))
                return functional.normalize(forward(*inputs).float()).cpu().numpy()

        return embed

    return {f"PyTorch {name}": embedder(*setting) for name, setting in SETTINGS.items()}


def trainers(network, centres, batch, config, parts):
    """For each setting, a function that takes a step on the stored canvases and gives its loss."""
    start = nn.ModuleList([ViT(network), nn.Linear(*centres.shape[::-1], bias=False)])
    start[1].load_state_dict({"weight": _tensor(centres)})
    image, heat, fingers = (_tensor(batch[name]).to(DEVICE) for name in ("image", "map", "finger"))

    def trainer(bfloat16, compiled, parts):
        vit, head = model = copy.deepcopy(start).to(DEVICE)
        optimizer = torch.optim.AdamW(
            model.parameters(), config.learning_rate, weight_decay=config.weight_decay, fused=True
        )
        forward = torch.compile(vit, dynamic=False) if compiled else vit

        def step():
            optimizer.zero_grad()
            total, chunks = 0, (tensor.chunk(parts) for tensor in (image, heat, fingers))
            for *inputs, labels in zip(*chunks, strict=True):
                with _autocast(bfloat16):
                    loss = functional.cross_entropy(head(forward(*inputs)), labels.long()) / parts
                loss.backward()
                total += loss.detach()
            nn.utils.clip_grad_norm_(model.parameters(), config.clip_norm, foreach=True)
            optimizer.step()
            return total.item()

        return step

    return {
        f"PyTorch {name}{' in parts' * (count > 1)}": trainer(*setting, count)
        for name, setting in SETTINGS.items()
        for count in sorted({1, parts})
    }
