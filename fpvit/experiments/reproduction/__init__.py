"""The whole paper from one command: data, runs, measurements and results."""
