"""Time and peak memory of searching a gallery: python -m tests.benchmarks.gallery COUNT [MIB]

MIB limits the vectors that stay in memory between searches.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from flax import nnx

import fpvit
from fpvit.inference import gallery_search
from fpvit.inference.model import Model, save_model
from fpvit.networks.network import Runtime
from fpvit.networks.vit import ViT, ViTConfig
from tests.benchmarks.pairs import peak_mib

WIDTH, CHUNK = 384, 10_000


def vectors_of(chunk):
    vectors = np.random.default_rng(chunk).standard_normal((CHUNK, WIDTH), np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def untrained_model(folder):
    canvas = fpvit.CanvasSettings()
    config = ViTConfig(patch_px=16, width=WIDTH, depth=1, heads=6, mlp_width=8, use_map=True)
    shapes = nnx.eval_shape(lambda: ViT(config, canvas, Runtime(), nnx.Rngs(0)))
    for _, weight in nnx.to_flat_state(nnx.state(shapes)):
        weight.set_value(np.zeros(weight.shape, np.float32))
    save_model(Model(shapes, canvas), folder)
    return folder


def timed(work):
    started = time.perf_counter()
    result = work()
    return round(time.perf_counter() - started, 2), result


def main(count, folder):
    gallery, chunks = fpvit.Gallery(folder / "g.db", untrained_model(folder)), count // CHUNK

    def fill():
        for chunk in range(chunks):
            gallery.add([f"{chunk}/{row}" for row in range(CHUNK)], vectors_of(chunk))

    def search(probes):
        return timed(lambda: gallery.search_embeddings(probes, top=10, threshold=0.9))

    result = {"add_s": timed(fill)[0], "file_mib": gallery.path.stat().st_size >> 20}
    probes, result["before_mib"] = vectors_of(chunks - 1)[:256], peak_mib()
    result["first_s"], result["first_peak_mib"] = search(probes[:1])[0], peak_mib()
    result["second_s"] = search(probes)[0]
    result["later_s"], found = search(probes)
    result["found"] = np.mean([r.id == f"{chunks - 1}/{row}" for row, r in enumerate(found)])
    print(json.dumps(result | {"peak_mib": peak_mib()}))


if __name__ == "__main__":
    if sys.argv[2:]:
        gallery_search.RESIDENT_BYTES = int(sys.argv[2]) << 20
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]), Path(scratch))
