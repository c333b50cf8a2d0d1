"""A stand-in for the parts of google.colab that the notebooks use.

Each call is noted in the file colab-calls.txt, in the folder that FAKE_COLAB names.
"""

import os
from pathlib import Path


def home():
    return Path(os.environ["FAKE_COLAB"])


def note(call):
    with (home() / "colab-calls.txt").open("a") as calls:
        print(call, file=calls)
