"""Writes fpvit/models/trained_on_v1.json, the record of the real prints that v1 was tuned on.

python -m tests.inference.record_v1 $FPVIT_TEST_DATA/minex
"""

import sys

import fpvit
from fpvit.base.storage import write_document
from fpvit.data.labels import hold_out
from fpvit.data_prep.layouts import list_prints
from fpvit.front_ends.sources import make_canvases
from fpvit.inference import trained_on
from fpvit.inference.model_files import PACKAGED, read_description


def tuned_and_held_out(minex):
    """Returns the entries of the listing that v1 was tuned on, and the others."""
    entries = list_prints(minex, fpvit.ListingOptions(allow_unusable=True)).entries
    parts = hold_out([entry.label for entry in entries], 0.5, 500, seed=0)
    return [[entries[position] for position in part] for part in parts]


def canvases_of(entries):
    """Yields the canvas of each entry, as v1 sees it."""
    sources = [entry.source for entry in entries]
    return (
        one.product for one in make_canvases(sources, fpvit.CanvasSettings(front_end=1), workers=1)
    )


if __name__ == "__main__":
    tuned, _ = tuned_and_held_out(sys.argv[1])
    members = read_description(PACKAGED["v1"].folder)["training"]["members"]
    assert all(member["prints"] == len(tuned) for member in members)
    record = trained_on.record_of(
        members[0]["data"],
        members[0]["data_identity"],
        [entry.label.subject for entry in tuned],
        lambda chosen: canvases_of([tuned[index] for index in chosen]),
    )
    content = {"config_identities": [one["config_identity"] for one in members], "record": record}
    write_document(trained_on._OF_V1, "fpvit training data", 1, content)
