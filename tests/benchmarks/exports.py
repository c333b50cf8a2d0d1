"""Exports against fpvit: python -m tests.benchmarks.exports DATA [MODEL [EXPORT...]]

An EXPORT is savedmodel, timm, or LiteRT's float32, float16 or int8, and the default is all of them.
Each runs in its own runtime, by the manual's program, on every FVC print at 500 ppi. The error
rates are those of the bare vectors over all pairs of a set, and a print that is refused scores 0.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import fpvit
from fpvit.inference.model import load_model
from fpvit.networks.published import require_expressible
from tests.benchmarks.accuracy import FIRST, GENUINE, SECOND, figures, row, sources_of
from tests.inference import runtimes
from tests.inference.pixel_programs import agreement, at_500_ppi, by_fpvit
from tests.support import FVC_SETS

EXPORTS = ("savedmodel", "float32", "float16", "int8", "timm")
IN_TIMM = """
with torch.no_grad():
    batches = torch.from_numpy(np.load(sys.argv[1])).split(8)
    np.save(sys.argv[1], torch.nn.functional.normalize(torch.cat(list(map(model, batches)))))
"""


def by_export(export, model, folder, files, wanted):
    """Returns the vectors that an export gives for the files of one set, and its size in bytes."""
    format = export if export in runtimes.PLACES else "litert"
    out = folder / runtimes.PLACES[format]
    if format == "litert":
        fpvit.export(out, model, size=Image.open(files[0]).size, weights=export)
    elif not out.exists():
        fpvit.export(out, model, format=format)
    parts = [file for file in (out, *out.rglob("*")) if file.is_file() and file.suffix != ".npz"]
    size = sum(file.stat().st_size for file in parts)
    if format != "timm":
        return runtimes.embed_files(format, folder, files)[0], size
    usable, vectors, passed = wanted.any(1), np.zeros_like(wanted), folder / "arrays.npy"
    np.save(passed, fpvit.Preprocessor(out, workers=1)(np.array(files)[usable], ppi=500)["image"])
    runtimes.run(format, runtimes.manuals_program(format) + IN_TIMM, folder, passed)
    vectors[usable] = np.load(passed)
    return vectors, size


def measures(vectors, wanted, threshold):
    """The cosines, the EER, the TAR at FAR 0.1%, and the two rates at the model's threshold."""
    scores = (vectors @ vectors.T)[FIRST, SECOND]
    accepted = [100 * (scores[pairs] >= threshold).mean() for pairs in (GENUINE, ~GENUINE)]
    return agreement(vectors, wanted), np.array([*figures(scores), *accepted])


def report(title, size, cosines, rates):
    closeness = f"{cosines.min():.6f}", f"{np.median(cosines):.6f}", (cosines < 0.999).sum()
    row(*title, f"{size / 1e6:.1f}", *closeness, *(f"{rate:.3f}" for rate in rates))
    sys.stdout.flush()


def main(folder, data, model="latest", *exports):
    exports = list(exports or EXPORTS)
    if "timm" in exports:
        try:
            require_expressible(load_model(model).network.config)
        except fpvit.InputError as refusal:
            print(refusal, file=sys.stderr)
            exports.remove("timm")
    threshold = fpvit.load(model).thresholds.get("embedding", {}).get("0.001", np.inf)
    results = {name: [] for name in ("fpvit", *exports)}
    closeness = "Lowest cosine", "Median cosine", "Below 0.999"
    row("Set", "Export", "MB", *closeness, "EER", "TAR", "TAR at threshold", "FAR at threshold")
    for name in FVC_SETS:
        files = [at_500_ppi(source, folder) for source in sources_of(Path(data).resolve(), name)]
        wanted = by_fpvit(model, files)[0]
        for export, rows in results.items():
            is_ours = export == "fpvit"
            vectors, size = (
                (wanted, 0) if is_ours else by_export(export, model, folder, files, wanted)
            )
            rows.append((size, *measures(vectors, wanted, threshold)))
            report((name, export), *rows[-1])
    for export, rows in results.items():
        sizes, cosines, rates = zip(*rows, strict=True)
        report(("All", export), max(sizes), np.concatenate(cosines), np.mean(rates, 0))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
