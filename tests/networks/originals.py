"""Writes originals.json: what timm and transformers make of their own weights.

    python tests/networks/originals.py        # with torch, timm and transformers installed

The small models have seeded weights, which the tests draw again; the others come from the hub.
"""

import json
import tempfile
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy

GOLDEN = Path(__file__).with_name("originals.json")
MEAN, DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
KEPT = 32  # Values of each output.


def picture(size):
    y, x = np.indices((size, size))
    return (128 + 90 * np.sin(x * 0.9 + 7 * np.sin(y / 23)) * np.cos(x * y / 3e3)).astype(np.uint8)


def write_seeded(folder, shapes, config):
    tensors = {}
    for name, shape in shapes.items():
        values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
        if len(shape) == 1:
            values = 0.3 * values + (not name.endswith(("bias", "mean")))
        elif name.endswith("weight"):
            values *= (3 / np.prod(shape[1:])) ** 0.5
        tensors[name] = np.asarray(values, np.float32)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    preprocessor = {"image_mean": MEAN, "image_std": DEVIATION}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return folder


def output_of(model, size, mean=MEAN, deviation=DEVIATION):
    import torch

    image = picture(size)
    if hasattr(model, "conv1"):  # We pad with the canvas's grey, and timm with the mean colour.
        model.conv1.padding, image = (0, 0), np.pad(image, 3, constant_values=128)
    pixels = ((image[..., None] / 255 - mean) / deviation).transpose(2, 0, 1)
    with torch.no_grad():
        output = model.eval()(torch.tensor(pixels[None], dtype=torch.float32))
    output = output if torch.is_tensor(output) else output.last_hidden_state[:, 0]
    return [round(value, 6) for value in output[0, :KEPT].tolist()]


def seeded_cases(folder):
    import safetensors.torch
    import transformers
    from timm.models import resnet, vision_transformer

    def vit(**more):
        sizes = {"img_size": 64, "patch_size": 16, "embed_dim": 128, "depth": 2, "num_heads": 2}
        return vision_transformer.VisionTransformer(**sizes, num_classes=0, **more)

    for name, model in {
        "resnet14": resnet.ResNet(resnet.Bottleneck, [1, 1, 1, 1], num_classes=0),
        "resnet12": resnet.ResNet(resnet.BasicBlock, [1, 2, 1, 1], num_classes=0),
        "vit_tiny_patch16_64": vit(),
        "vit_tiny_patch16_dinov2": vit(init_values=1.0, no_embed_class=True),
    }.items():
        shapes = {key: list(value.shape) for key, value in model.state_dict().items()}
        config = {"architecture": name, "pretrained_cfg": {"mean": MEAN, "std": DEVIATION}}
        write_seeded(folder, shapes, config)
        model.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
        yield name, {"shapes": shapes, "config": config, "output": output_of(model, 64)}

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "image_size": 64}
    for name in ("dinov2", "vit"):
        config = {"model_type": name, **sizes, "patch_size": 16, "intermediate_size": 128}
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**config))
        model.save_pretrained(folder)
        saved = safetensors.numpy.load_file(folder / "model.safetensors")
        shapes = {key: list(value.shape) for key, value in saved.items()}
        model = transformers.AutoModel.from_pretrained(write_seeded(folder, shapes, config))
        yield name, {"shapes": shapes, "config": config, "output": output_of(model, 64)}


def hub_cases():
    import timm
    from transformers import AutoModel

    for name in ("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"):
        yield name, output_of(timm.create_model(f"hf-hub:{name}", True, num_classes=0), 224)
    yield (
        "facebook/dinov2-small",
        output_of(AutoModel.from_pretrained("facebook/dinov2-small"), 518),
    )
    name = "google/vit-base-patch16-224"
    yield name, output_of(AutoModel.from_pretrained(name), 224, [0.5] * 3, [0.5] * 3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        golden = {"seeded": dict(seeded_cases(Path(scratch))), "hub": dict(hub_cases())}
    GOLDEN.write_text(json.dumps(golden, separators=(",", ":")) + "\n")
