"""Draws the README's picture from a synthetic print: python -m tests.reports.readme_picture"""

import fpvit
from tests.support import impression

if __name__ == "__main__":
    figure = fpvit.plots.plot_pipeline(impression(3).image, ppi=500)
    figure.savefig("docs/pipeline.png", dpi=100, metadata={"Software": None})
