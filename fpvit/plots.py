"""Draws Matplotlib figures of prints, runs and results, without a display or global state."""

from fpvit.evaluation.error_plots import (
    plot_cmc,
    plot_det,
    plot_discard,
    plot_open_set,
    plot_scores,
    plot_training,
)
from fpvit.evaluation.print_plots import (
    plot_embedding_map,
    plot_fusion,
    plot_hardest_pairs,
    plot_match,
    plot_pipeline,
    plot_saliency,
    plot_score_matrix,
    plot_suspects,
)

__all__ = [
    "plot_cmc",
    "plot_det",
    "plot_discard",
    "plot_embedding_map",
    "plot_fusion",
    "plot_hardest_pairs",
    "plot_match",
    "plot_open_set",
    "plot_pipeline",
    "plot_saliency",
    "plot_score_matrix",
    "plot_scores",
    "plot_suspects",
    "plot_training",
]
