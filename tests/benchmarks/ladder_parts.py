"""The options that the ladder tries and fpvit does not offer, as two networks and a loss.

Use one in a run of your own with: fpvit train --plugin tests/benchmarks/ladder_parts.py ...
"""

import functools
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import fpvit
from fpvit.inference.model import load_model
from fpvit.networks.layers import unit
from fpvit.networks.losses import LossConfig, Pairs
from fpvit.networks.published import convert, read_published
from fpvit.networks.vit import Block, ViT, ViTConfig, patchify
from fpvit.prints.neighbourhoods import unpack_field


class DroppingBlock(Block):
    """Leaves each of its two layers out at random for each print (arXiv 1603.09382)."""

    def __init__(self, block, chance):
        vars(self).update(vars(block))
        self.drop = nnx.Dropout(chance, broadcast_dims=(1, 2), rngs=nnx.Rngs(0))

    def _scaled(self, layer, change):
        prints = change.reshape(-1, 1 if self.class_only else self.count, change.shape[1])
        return self.drop(super()._scaled(layer, prints)).reshape(change.shape)


@fpvit.register_network("drop_path_vit")
class DropPathViT(ViT):
    @dataclass(frozen=True, kw_only=True)
    class Config(ViTConfig):
        drop_path: float = 0.1

    def __init__(self, config, canvas, runtime, rngs):
        super().__init__(config, canvas, runtime, rngs)
        self.blocks = nnx.List([DroppingBlock(block, config.drop_path) for block in self.blocks])


@fpvit.register_network("overlapping_vit")
class OverlappingViT(ViT):
    """Also gives each token the map's cells in the eight patches around its own."""

    def __init__(self, config, canvas, runtime, rngs):
        super().__init__(config, canvas, runtime, rngs)
        values = 9 * (config.patch_px // config.map_cell_px) ** 2 * canvas.map_channels
        self.around = nnx.Linear(values, config.width, use_bias=False, rngs=rngs)

    def tokens(self, canvases):
        patch, cell, border = self.config.patch_px, self.config.map_cell_px, self.config.border_px
        heat = canvases["map"][:, border:-border, border:-border].astype(jnp.float32)
        side = heat.shape[1] // patch
        cells = nnx.avg_pool(heat, (cell, cell), (cell, cell)) * (cell * 2.5 / 255)
        grid = patchify(cells, patch // cell).reshape(len(heat), side, side, -1)
        grid = jax.lax.optimization_barrier(jnp.pad(grid, [(0, 0), (1, 1), (1, 1), (0, 0)]))
        around = [grid[:, y : y + side, x : x + side] for y in range(3) for x in range(3)]
        around = self.around(jnp.concatenate(around, -1).reshape(len(heat), side**2, -1))
        return super().tokens(canvases) + jnp.pad(around, [(0, 0), (1, 0), (0, 0)])


@functools.cache
def teacher():
    """Returns the minutiae network of v1."""
    return load_model("v1").network.members[1]


@fpvit.register_loss("trial_pairs")
class TrialPairs(Pairs):
    """Adds further terms to the pair loss. Each is off while its weight is 0."""

    @dataclass(frozen=True, kw_only=True)
    class Config(LossConfig):
        smoothing: float = 0.0
        teacher_weight: float = 0.0
        token_map_weight: float = 0.0
        token_flow_weight: float = 0.0
        token_width: int = 96

    def __init__(self, config, width, fingers, rngs):
        self.config = config
        zeros = nnx.initializers.zeros
        self.guess = nnx.Linear(config.token_width, 24, kernel_init=zeros, rngs=rngs)

    def loss_and_metrics(self, network, batch):
        config, tokens = self.config, network.encoded(batch)
        vectors = unit(network.read_out(tokens))
        loss, accuracy = self(vectors, batch["finger"])
        metrics = {"accuracy": accuracy, "pair_loss": loss}
        if config.smoothing:
            # A pair's loss is a cross-entropy of two classes. This is the other class's share.
            scores = config.scale * jnp.inner(vectors, vectors)
            others = jnp.where(batch["finger"][:, None] != batch["finger"], scores, -jnp.inf)
            rivals = jax.nn.logsumexp(others) - jnp.log(len(scores))
            loss += config.smoothing / 2 * (jnp.diagonal(scores, 1)[::2].mean() - rivals)
        if config.teacher_weight:
            theirs = unit(teacher()(batch))
            errors = jnp.inner(vectors, vectors) - jnp.inner(theirs, theirs)
            metrics["teacher_error"] = (errors**2).mean()
            loss += config.teacher_weight * metrics["teacher_error"]
        if config.token_map_weight or config.token_flow_weight:
            guess = self.guess(network.norm(tokens[:, 1:]))
            side, pitch = round(guess.shape[1] ** 0.5), network.config.patch_px / 2
            guess = guess.reshape(-1, side, side, 2, 2, 6).swapaxes(2, 3)
            guess = guess.reshape(-1, 2 * side, 2 * side, 6)
            axis = network.config.border_px + pitch * (np.arange(2 * side) + 0.5) - 0.5

            def bell(at):
                return jnp.exp(-0.5 * jnp.minimum(((at[..., None] - axis) / (pitch / 2)) ** 2, 30))

        if config.token_map_weight:
            x, y, angle, _ = jnp.unstack(batch["minutiae"], axis=-1)
            values = jnp.stack([x * 0 + 1, jnp.cos(angle), jnp.sin(angle)], -1)
            values *= 4 * batch["present"][..., None]
            wanted = jnp.einsum("bmy,bmxc->byxc", bell(y), bell(x)[..., None] * values[:, :, None])
            metrics["map_error"] = ((guess[..., :3] - wanted) ** 2).mean()
            loss += config.token_map_weight * metrics["map_error"]
        if config.token_flow_weight:
            field = unpack_field(batch["mask"], batch["ridge_field"])
            field = jnp.concatenate([field[..., 1:3], 4 * field[..., 4:]], -1)
            shares = bell(4 * jnp.arange(field.shape[1]) + 1.5)
            shares /= shares.sum(0)
            wanted = jnp.einsum("brkc,ry,kx->byxc", field, shares, shares)
            metrics["flow_error"] = ((guess[..., 3:] - wanted) ** 2).mean()
            loss += config.token_flow_weight * metrics["flow_error"]
        return metrics | {"loss": loss}


def dinov2_weights(config, canvas):
    """Cuts DINOv2-small down to a ViT of this config, by weight selection (arXiv 2311.18823).

    It keeps the first blocks, and evenly spaced heads and values in each of them.
    """
    sizes = {"width": 384, "depth": 12, "heads": 6, "mlp_width": 1536, "layer_scale": True}
    whole = replace(config, **sizes)
    weights = convert(read_published("hf:facebook/dinov2-small"), whole, canvas)

    def spaced(count, among):
        return np.arange(count) * among // count

    stream, hidden = spaced(config.width, 384), spaced(config.mlp_width, 1536)
    heads = (64 * spaced(config.heads, 6)[:, None] + spaced(config.head_width, 64)).ravel()
    qkv = (384 * np.arange(3)[:, None] + heads).ravel()
    layers = {"qkv": (stream, qkv), "mix": (heads, stream)}
    layers |= {"expand": (stream, hidden), "contract": (hidden, stream)}
    chosen = {}
    for name, value in weights.items():
        *_, layer, kind = "", *name.split(".")
        if layer in ("mix", "contract"):  # The ladder's ViT has no gains, so they are folded in.
            value = value * weights[f"blocks.{name.split('.')[1]}.gains"][int(layer == "contract")]
        rows, columns = layers.get(layer, (slice(None), stream))
        chosen[name] = (value[rows] if kind == "kernel" else value)[..., columns]
    return chosen
