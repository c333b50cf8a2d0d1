"""Times the int8 shortlist of a gallery beside libraries that could take its place on a CPU.

    pip install faiss-cpu simsimd usearch && python -m tests.benchmarks.shortlists

Each finds the 10 best of 262,144 int8 vectors of 384 values, on all cores. SimSIMD gives only the
products, so NumPy picks the best of those.
"""

import os
import timeit

import faiss
import numpy as np
import simsimd
from usearch import index as usearch

from fpvit.base.mesh import make_mesh
from fpvit.matching import shortlist

COUNT, WIDTH, TOP, CORES = 1 << 18, 384, 10, os.cpu_count()

if __name__ == "__main__":
    vectors = np.random.default_rng(0).standard_normal((COUNT, WIDTH), np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    codes, mesh = np.rint(vectors * 127 / np.abs(vectors).max()).astype(np.int8), make_mesh()
    parts = np.arange(COUNT).reshape(-1, shortlist.coded_block_size(mesh))
    blocks = [shortlist.make_coded_block(vectors[part], part, mesh) for part in parts]
    kind = faiss.ScalarQuantizer.QT_8bit_direct_signed
    flat = faiss.IndexScalarQuantizer(WIDTH, kind, faiss.METRIC_INNER_PRODUCT)
    flat.add(codes.astype(np.float32))
    searches = {
        "fpvit": lambda n: shortlist.shortlists(vectors[:n], blocks, TOP, mesh),
        "FAISS": lambda n: flat.search(codes[:n].astype(np.float32), TOP),
        "USearch": lambda n: usearch.search(
            codes, codes[:n], TOP, usearch.MetricKind.Cos, exact=True, threads=CORES
        ),
        "SimSIMD": lambda n: np.argpartition(
            np.asarray(simsimd.cdist(codes[:n], codes, "dot", threads=CORES, out_dtype="float32")),
            -TOP,
        ),
    }
    print("Million comparisons a second, for 1 and for 256 probes")
    for name, search in searches.items():
        best_s = {n: min(timeit.repeat(lambda: search(n), number=1, repeat=4)) for n in (1, 256)}  # noqa: B023
        print(f"{name:10}", *(f"{n * COUNT / s / 1e6:8,.0f}" for n, s in best_s.items()))
