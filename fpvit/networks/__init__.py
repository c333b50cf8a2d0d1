"""This package holds the networks, their losses and published weights."""
