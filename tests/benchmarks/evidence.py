"""Counts the decisions on small prints, on traces and on cut minutiae files, with no flags.

python -m tests.benchmarks.evidence FOLDER_OF_REAL_DATA [minex|fcj2020] [PRINTS]
"""

import itertools
import logging
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import fpvit


def middle(side):
    def cut(image):
        y, x = _centre(image)
        return image[max(0, y - side // 2) :, max(0, x - side // 2) :][:side, :side]

    return cut


def tip(height):
    def cut(image):
        top = np.flatnonzero(_ridged(image).sum(1) > 60)[0]
        return image[top : top + height, max(0, _centre(image)[1] - 128) :][:, :256]

    return cut


PARTS = {
    "Whole prints": lambda image: image,
    "160 px from the middle": middle(160),
    "128 px from the middle": middle(128),
    "96 px from the middle": middle(96),
    "The top 170 px": tip(170),
    "The top 120 px": tip(120),
}


def _ridged(image):
    change = np.abs(np.gradient(image.astype(float))).sum(0)
    return change > np.percentile(change, 75)


def _centre(image):
    return np.argwhere(_ridged(image)).mean(0).astype(int)


def over_trace(own, last, contrast, shift_px):
    """Lays a finger beside the trace of another, whose ink has this share of the first one's."""
    sheet = np.ones((640, 640))
    for image, share, sign in ((own, 1, 1), (last, contrast, -1)):
        paper, darkest = np.percentile(image, [97, 2])
        ink = ((paper - image) / (paper - darkest)).clip(0, 1)
        y, x = _centre(image)
        ink = np.pad(ink, 320)[y : y + 640, x : x + 640]
        ink *= np.clip(8 - 8 * np.hypot(*(np.indices(ink.shape) - 320) / [[[200]], [[150]]]), 0, 1)
        sheet *= 1 - 0.85 * share * np.roll(ink, sign * np.array(shift_px) // 2, (0, 1))
    return np.rint(250 * sheet[60:-60, 80:-80]).astype(np.uint8)


def rates(model, prints, fingers, **scoring):
    """Returns the shares of the impostor pairs and of the genuine pairs that match.

    Deciding a pair is slow, so only the mates and the best fiftieth of the others are decided.
    """
    scores = model.score(prints, **scoring).scores
    high = np.quantile(scores[np.array(fingers)[:, None] != fingers], 0.98)
    counts = np.zeros((2, 2))
    for one, other in itertools.combinations(range(len(prints)), 2):
        is_mate = fingers[one] == fingers[other]
        is_near = is_mate or scores[one, other] >= high
        is_match = is_near and model.compare(prints[one], prints[other], **scoring).match
        counts[int(is_mate), int(is_match)] += 1
    return counts[:, 1] / np.maximum(counts.sum(1), 1)


def usable_templates(model, images, fingers):
    templates, kept = [], []
    for image, finger in zip(images, fingers, strict=True):
        try:
            templates.append(model.template(image, ppi=500).to_bytes())
            kept.append(finger)
        except fpvit.InputError:
            continue
    return templates, kept


def beside_traces(model, images, fingers, contrast, count):
    """Returns how many strangers match the finger of the trace, and how many match their own."""
    rng, matches = np.random.default_rng(0), np.zeros(2, int)
    for _ in range(count):
        own = rng.integers(len(images))
        last = rng.choice(np.flatnonzero(np.array(fingers) != fingers[own]))
        shift = rng.uniform(80, 170) * np.exp(2j * np.pi * rng.random())
        both = over_trace(images[own], images[last], contrast, (int(shift.imag), int(shift.real)))
        for probe in usable_templates(model, [both], [0])[0]:
            matches += [model.compare(probe, images[one], ppi=500).match for one in (last, own)]
    return matches


def central_minutiae(file, count):
    """Returns an .xyt file with only the minutiae that are nearest its middle."""
    rows = np.loadtxt(file, int)
    nearest = np.argsort(np.hypot(*(rows[:, :2] - np.median(rows[:, :2], 0)).T))[:count]
    return "".join(
        f"{x} {y} {angle} {quality}\n" for x, y, angle, quality in rows[nearest]
    ).encode()


def labelled(folder, count):
    files = sorted(folder.glob("*.png"))[:count]
    images = [np.asarray(Image.open(file).convert("L")) for file in files]
    return images, [file.stem.rpartition("_")[0] for file in files]


def main(real_data, name="fcj2020", count=240):
    logging.disable(logging.WARNING)
    model, real_data = fpvit.load(workers=1), Path(real_data)
    images, fingers = labelled(real_data / name, int(count))
    print("Prints | refused | FAR, TAR | the same with --no-rerank")
    for part, cut in PARTS.items():
        templates, kept = usable_templates(model, [cut(image) for image in images], fingers)
        found = [rates(model, templates, kept, rerank=rerank) for rerank in (True, False)]
        print(
            part,
            len(images) - len(kept),
            *(f"{far:.3%} {tar:.1%}" for far, tar in found),
            sep=" | ",
        )
    for contrast in (0.1, 0.2, 0.3, 0.4):
        strangers, owners = beside_traces(model, images, fingers, contrast, 50)
        print(
            f"Of 50 beside a trace of {contrast:.0%}, {strangers} match it and {owners} their own"
        )
    files = sorted((real_data / "peers/nbis_xyt/FVC2002_DB1_B").glob("*.xyt"))
    for size in (5, 10, 20):
        cut = [central_minutiae(file, size) for file in files]
        far, tar = rates(model, cut, [file.stem[:3] for file in files])
        print(f"Files of {size} minutiae | {far:.3%} {tar:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
