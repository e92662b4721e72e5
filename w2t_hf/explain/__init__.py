"""Where on a slide an answer came from: heatmaps, top patches and GeoJSON."""

from w2t_hf.explain.explanation import Explanation
from w2t_hf.explain.heatmap import Heatmap, NoCoordinatesError

__all__ = ["Explanation", "Heatmap", "NoCoordinatesError"]
