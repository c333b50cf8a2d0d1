"""Draws the README's picture from a synthetic print: python -m tests.evaluation.readme_picture"""

import fpvit
from fpvit.data.synthesis.generator import Generator

if __name__ == "__main__":
    image = Generator(5, wear=0.3).prints(1, 1)[0].image
    figure = fpvit.plots.plot_pipeline(image, "v1", ppi=500)
    figure.savefig("docs/pipeline.png", dpi=100, bbox_inches="tight", metadata={"Software": None})
