"""Tests that a mistake in a zone or a TPU type is found before anything is requested."""

import pytest

from fpvit.base.hardware import tpu_slice, why_unlisted

ROUTES = {
    "tpu-vm": ["tpu-vm", "--name=pod", "--create"],
    "gke": ["gke", "--name=run", "--cluster=mine", "--image=image"],
}
TRAIN = ["--", "train", "--config=tiny", "--data=gs://b/data", "--workdir=gs://b/run"]
MISTAKES = [
    ("us-east5-b", "v6e-15", "The nearest are v6e-8 and v6e-16", "no v6e-15 in us-east5-b"),
    ("us-east5-b", "v6-16", "no TPU generation v6", None),
    ("us-east5-b", "v7e-16", "no TPU generation v7e", None),
    ("us-east5-b", "h100-8", "no TPU generation h100", None),
    ("us-east5-b", "v6e-512", "no slice v6e-512", "no v6e-512 in us-east5-b"),
    ("us-east5-b", "v5litepod-16", "us-east5-b has no v5litepod-16", "lists no v5litepod-16"),
    ("us-central2-b", "v4-24", "no slice v4-24", "The nearest types there are v4-"),
    ("us-east5-z", "v6e-16", "us-east5-z is not a zone with TPUs", None),
    ("us-east5", "v6e-16", "--zone must be a zone", None),
]


def place(zone, kind):
    return [f"--zone={zone}", f"--accelerator-type={kind}"]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("zone", "kind", "by_table", "by_gcloud"), MISTAKES)
def test_a_mistake_is_refused_in_a_dry_run_and_in_a_launch(
    fakes, route, zone, kind, by_table, by_gcloud
):
    line = [*ROUTES[route], *place(zone, kind)]
    done = fakes.launch(*line, "--dry-run", *TRAIN, status=2)
    assert by_table in done.err and len(done.err.splitlines()) == 1 and not done.out
    assert not fakes.calls()
    done = fakes.launch(*line, *TRAIN, status=2)
    assert ((route == "tpu-vm" and by_gcloud) or by_table) in done.err
    assert not fakes.calls("create") and not fakes.rehearsed


@pytest.mark.parametrize(
    ("zone", "kind", "on_gke", "accepted"),
    [
        ("us-east5-a", "v5p-384", False, True),  # This is 4x4x12.
        ("us-east5-a", "v5p-17920", False, True),  # This is a whole pod.
        ("us-east5-a", "v5p-192", False, False),
        ("us-central1-c", "tpu7x-4x4x8", True, True),
        ("us-central1-c", "tpu7x-2x2x3", True, False),
        ("us-central1-a", "v3-8", False, True),
        ("us-central1-a", "v3-32", False, False),
        ("europe-west4-a", "v3-32", False, True),
        ("europe-west4-a", "v3-32", True, False),
        ("us-west4-a", "v5litepod-4", False, True),
        ("us-west4-a", "v5litepod-4", True, False),
    ],
)
def test_the_table_has_googles_slices(zone, kind, on_gke, accepted):
    assert (why_unlisted(zone, tpu_slice(kind), on_gke) is None) == accepted


def test_a_dry_run_checks_the_zone_of_an_existing_tpu_but_deleting_is_never_held_up(fakes):
    line = ["tpu-vm", "--name=pod", "--zone=us-eats5-b", "--delete"]
    assert "Did you mean us-east5-b?" in fakes.launch(*line, "--dry-run", status=2).err
    fakes.existing(type="a type of the future")
    fakes.launch(*line)
    assert fakes.cloud["tpu"] is None


@pytest.mark.parametrize("route", ROUTES)
def test_a_flag_lets_a_new_zone_and_generation_past_the_table(fakes, route):
    line = [*ROUTES[route], *place("us-new9-a", "v9-16")]
    line += ["--runtime-version=new"] * (route == "tpu-vm")
    assert "--allow-unlisted" in fakes.launch(*line, "--dry-run", *TRAIN, status=2).err
    fakes.launch(*line, "--allow-unlisted", "--dry-run", *TRAIN)
    fakes.launch(*line, "--allow-unlisted", *TRAIN)
    assert [one["hardware"].name for one in fakes.rehearsed] == ["tpu-16", "tpu-16"]
    assert len(fakes.calls("create")) == 1


def test_gclouds_list_overrules_the_table_both_ways(fakes):
    absent = [*ROUTES["tpu-vm"], *place("us-east5-b", "v6e-256"), "--allow-unlisted"]
    assert "gcloud lists no v6e-256" in fakes.launch(*absent, status=2).err
    assert not fakes.calls("create")
    fakes.launch(*ROUTES["tpu-vm"], *place("us-new9-a", "v6e-16"))
    assert fakes.cloud["tpu"]["type"] == "v6e-16"


def test_the_table_decides_when_gcloud_gives_no_list(fakes):
    fakes.on("accelerator-types", fail="before")
    fakes.launch(*ROUTES["tpu-vm"], *place("us-east5-b", "v6e-16"))
    assert fakes.cloud["tpu"]
