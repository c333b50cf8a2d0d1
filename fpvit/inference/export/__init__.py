"""Models for other programs: bundles, StableHLO and ONNX, with a manifest and golden data."""
