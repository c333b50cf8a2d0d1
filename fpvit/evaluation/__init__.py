"""This package measures error rates, sets thresholds, and writes reports and figures."""
