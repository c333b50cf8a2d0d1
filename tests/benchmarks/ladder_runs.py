"""Trains and measures the short runs of tests/benchmarks/ladder.py."""

import functools
import time
from pathlib import Path

import jax
import numpy as np

import fpvit
from fpvit.base.mesh import compiler_options, make_mesh, replicated
from fpvit.configs import recipes
from fpvit.data.augmentation import AugmentationConfig, augment
from fpvit.data.batches import Batches, finger_classes
from fpvit.data.dataset import Dataset, Mixture
from fpvit.data.labels import hold_out
from fpvit.evaluation.verification import roc_of_scores
from fpvit.inference.model import embed_canvases
from fpvit.training.step import Trainer

STEPS, BATCH, BORDER_PX = 240, 32, 32
FEW_FINGERS, HELD_OUT_FINGERS = 1000, 300
_AUGMENTATION = recipes.on_pairs().augmentation
_PICTURES = ("image", "map")
_OTHER_AUGMENTATIONS = {
    "reshaped": {"reshape_fingers": 0.1},
    "shaken": {"rotation_deg": 18.0, "shift_px": 14.0, "distortion_px": 6.0},
}


class Prints:
    """Holds the decoded prints of one test."""

    def __init__(self, shards, positions=None):
        positions = np.arange(len(shards)) if positions is None else positions
        self.canvases = list(shards.canvases(positions, _PICTURES))
        self.fingers = finger_classes(shards, positions)

    def figures(self, network):
        """Returns the EER and the TAR at a FAR of 0.1% over all pairs, in percent."""
        vectors = embed_canvases(network, self.canvases, make_mesh())
        pairs = np.triu_indices(len(vectors), 1)
        same = self.fingers[:, None] == self.fingers
        roc = roc_of_scores((vectors @ vectors.T)[pairs], same[pairs])
        return 100 * roc.eer, 100 * roc.tar_at(0.001)


class Data:
    """Divides the prints, and keeps the augmented batches in `folder` for all runs to share."""

    def __init__(self, synthetic, minex, fvc, folder):
        self.synthetic, self.minex, self.folder = Dataset(synthetic), Dataset(minex), Path(folder)
        labels = self.synthetic.labels
        few = [at for at, label in enumerate(labels) if int(label.subject) <= FEW_FINGERS // 2]
        few = np.array(sorted(few, key=lambda at: labels[at].name))
        used, held_out = hold_out([labels[at] for at in few], 0.5, HELD_OUT_FINGERS, 0)
        self.few, self.held_out = few[used], few[held_out]
        self.minex_used, minex_held_out = hold_out(self.minex.labels, 0.5, 500, 0)
        self.tests = {
            "synthetic": [Prints(self.synthetic, self.held_out)],
            "minex": [Prints(self.minex, minex_held_out)],
            "fvc": [Prints(Dataset(one)) for one in sorted(Path(fvc).iterdir())],
        }

    def figures(self, network):
        """Returns the EER and the TAR of each test, as means over its sets."""
        return {
            name: np.mean([one.figures(network) for one in sets], 0).round(2).tolist()
            for name, sets in self.tests.items()
        }

    def batch(self, kind, step):
        """Returns an augmented batch of "many" fingers, or of the "few" that most rungs use.

        The few can also be "reshaped" or "shaken" by the augmentation, or mixed with "minex".
        """
        path = self.folder / f"{kind}-{step}.npz"
        if not path.exists():
            batch = _augmented(step, self._batches(kind).at(step), self.synthetic.settings, kind)
            self.folder.mkdir(parents=True, exist_ok=True)
            np.savez(path.with_suffix(".part.npz"), **batch)
            path.with_suffix(".part.npz").rename(path)
        with np.load(path) as arrays:
            batch = dict(arrays)
        border = [(0, 0), (BORDER_PX, BORDER_PX), (BORDER_PX, BORDER_PX), (0, 0)]
        return batch | {name: np.pad(batch[name], border[: batch[name].ndim]) for name in _PICTURES}

    @functools.cache  # noqa: B019
    def _batches(self, kind):
        data, used = self.synthetic, self.few
        if kind == "many":
            used = np.setdiff1d(np.arange(len(data)), self.held_out)
        if kind == "minex":
            data = Mixture([self.synthetic, self.minex], [7, 1])
            used = np.concatenate([used, self.minex_used + len(self.synthetic)])
        parts = "image", "minutiae", "mask", "ridge_field"
        return Batches(data, used, BATCH, 0, parts, True, 64, "fingers")


@functools.partial(jax.jit, static_argnums=(2, 3), compiler_options=compiler_options(make_mesh()))
def _augmented(step, batch, settings, kind):
    section = _AUGMENTATION.to_dict() | {"reshape_fingers": 0.0}
    augmentation = AugmentationConfig.from_section(section | _OTHER_AUGMENTATIONS.get(kind, {}))
    batch = augment(jax.random.key(step), batch, augmentation, settings)
    seen = slice(BORDER_PX, -BORDER_PX)
    return batch | {name: batch[name][:, seen, seen].round().astype("uint8") for name in _PICTURES}


@functools.cache
def trainer_for(changes, canvas):
    """Builds a step without augmentation, since the stored batches have had theirs."""
    plain = {f"augmentation.{key}": getattr(AugmentationConfig, key) for key in _AUGMENTATION}
    config = fpvit.load_config("vit_concat", dict(changes) | plain)
    return Trainer(config, canvas, FEW_FINGERS - HELD_OUT_FINGERS, STEPS, make_mesh())


def train(trainer, data, kind, seed, start):
    """Returns a trained network, and the CPU time of a step.

    The seed sets the order of the batches, and the initial weights other than those in `start`.
    """
    # Compiling this for each seed would take a fifth as long as the run.
    state = jax.device_get(trainer.changed({"seed": seed})._new_state(start))
    state, times = jax.device_put(state, replicated(trainer.mesh)), []
    for step in np.random.default_rng(seed).permutation(STEPS).tolist():
        batch = data.batch(kind, step)
        began = time.process_time()
        state, _ = jax.block_until_ready(trainer.step(state, batch))
        times.append(time.process_time() - began)
    return trainer.network(state), float(np.median(times))
