import functools

import jax
import numpy as np
import pytest

import fpvit
from fpvit import CanvasSettings
from fpvit.configs import recipes
from fpvit.data import augmentation
from fpvit.data.augmentation import AugmentationConfig
from fpvit.data.batches import Batches
from fpvit.front_ends.v1.ridges import ridge_frequency
from fpvit.front_ends.v1.stages import make_canvas
from fpvit.prints.canvas import Canvas, stack
from tests.support import canvas_parts, impression, minutiae_of, print_of


def batch_of(shards, stored_map):
    parts = ("image", "map" if stored_map else "minutiae")
    return Batches(shards, np.arange(48), 16, 0, parts).at(0)


@pytest.fixture(params=["gather", "matmul"])
def method(request):
    """CPUs and GPUs resample by the first, and TPUs by the second."""
    return request.param


def augmented(key, batch, changes, settings, method="gather"):
    jitted = jax.jit(lambda key, batch: augmentation.augment(key, batch, changes, settings, method))
    return jax.device_get(jitted(key, batch))


def augment(key, batch, changes, settings, method="gather"):
    changed = augmented(key, batch, changes, settings, method)
    return changed["image"], changed["map"]


@pytest.mark.slow
def test_without_geometry_the_stored_map_is_used(shards):
    batch, tone = batch_of(shards, True), AugmentationConfig(noise=0.5, contrast=0.3)
    assert not tone.redraws_map
    images, maps = augment(jax.random.key(0), batch, tone, shards.settings)
    np.testing.assert_array_equal(maps, batch["map"])
    assert 1 < np.abs(images - batch["image"]).mean() < 30
    np.testing.assert_array_equal(
        augment(jax.random.key(0), batch, AugmentationConfig(), shards.settings)[0], batch["image"]
    )


@functools.cache
def cropper(settings, method):
    """Returns a function that moves nothing and crops by chance. One program serves any chance."""

    def crop(batch, chance):
        changes = AugmentationConfig(shift_px=1e-9, crop_chance=chance)
        changed = augmentation.augment(jax.random.key(0), batch, changes, settings, method)
        return changed.image, changed.map

    return jax.jit(crop)


def cropped(shards, chance, method):
    return jax.device_get(cropper(shards.settings, method)(batch_of(shards, False), float(chance)))


@pytest.mark.slow
def test_the_redrawn_map_is_the_stored_one(shards, method):
    images, maps = cropped(shards, 0, method)
    stored = batch_of(shards, True)
    np.testing.assert_allclose(images, stored["image"], atol=1e-3)
    assert stored["map"].max() > 200
    assert np.abs(maps - stored["map"]).max() <= 1  # A value on the edge of rounding.
    assert (maps != stored["map"]).mean() < 1e-4


# A bend turns the line between the two dots a little differently from the direction at the first
# dot, which is the one that the map must have. So the bound is wider where there are bends.
@pytest.mark.slow
def test_minutiae_move_and_turn_with_the_image(method):
    """The image is a dark dot at a minutia, and a light dot in the direction that it points."""
    settings = CanvasSettings(window_px=192, size_px=96, map_channels=12, map_sigma_px=3.5)
    y, x = np.indices((96, 96))
    pixels, at, angle = x + 1j * y, 58 + 40j, 1.0

    def dot(centre):
        return 100 * np.exp(-(np.abs(pixels - centre) ** 2) / 8)

    def centre(weights):
        return (weights * pixels).sum() / weights.sum()

    batch = Canvas(
        image=np.tile(128 - dot(at) + dot(at + 16 * np.exp(1j * angle)), (12, 1, 1)),
        minutiae=np.tile(np.float32([at.real, at.imag, angle, 1]), (12, 1, 1)),
        present=np.ones((12, 1), bool),
        finger=np.arange(12),
    )

    @jax.jit
    def move(batch, bend_px):
        moves = AugmentationConfig(
            rotation_deg=180, shift_px=16, scale=0.1, reshape_fingers=0.1, distortion_px=bend_px
        )
        return augmentation.augment(jax.random.key(1), batch, moves, settings, method)

    for distortion_px, bound_rad in [(0.0, 0.06), (6.0, 0.08)]:
        moved, directions = jax.device_get(move(batch, distortion_px)), []
        for image, heat in zip(moved.image, moved.map, strict=True):
            dark, light = centre((127.9 - image).clip(0)), centre((image - 128.1).clip(0))
            assert abs(centre(heat.sum(-1)) - dark) < 0.1
            direction = heat.sum((0, 1)) @ np.exp(2j * np.pi * np.arange(12) / 12)
            assert np.angle(direction / (light - dark)) == pytest.approx(0, abs=bound_rad)
            directions.append(np.angle(direction))
        assert np.std(directions) > 1


# There are three lines to cut along. A chance of a third gives one cut on average. Three cuts take
# more of the print, and cut through more of the minutiae's blobs, which are kept or dropped whole.
@pytest.mark.slow
@pytest.mark.parametrize(("chance", "most_cut", "most_lost"), [(1 / 3, 0.5, 0.1), (1, 0.7, 0.15)])
def test_cropping_takes_ridges_and_minutiae_together(shards, method, chance, most_cut, most_lost):
    stored = batch_of(shards, True)
    images, maps = cropped(shards, chance, method)
    cut = np.abs(images - stored["image"]) > 1
    assert 0.05 < cut.mean() < most_cut
    # The blob of a minutia that is kept reaches over the cut. With these prints and lines that is
    # 10.6% of the heat there even for one cut, so this bound cannot be a tenth.
    assert maps[cut].sum() < 0.15 * stored["map"][cut].sum()
    assert maps[~cut].sum() > (1 - most_lost) * stored["map"][~cut].sum()


def test_only_the_halving_line_can_take_the_core_away():
    """Its distance is uniform from -40 to 100 px, and a point survives on the near side."""
    rows = np.tile(np.float32([111.5, 111.5, 0, 1]), (4000, 1, 1))
    batch = Canvas(minutiae=rows, present=np.ones((4000, 1), bool), finger=np.arange(4000))

    def lost(**chances):
        changes, settings = AugmentationConfig(**chances), CanvasSettings()
        run = jax.jit(
            lambda b: augmentation.augment(jax.random.key(0), b, changes, settings).present
        )
        return 1 - float(run(batch).mean())

    assert lost(crop_chance=1) == 0
    assert lost(halve_chance=0.5) == pytest.approx(0.5 * 40 / 140, abs=0.02)


@pytest.mark.slow
def test_the_ridge_field_moves_as_the_front_end_says_it_should(method):
    """The field of a warped canvas, against the field that is found anew in the warped image."""
    settings, image = CanvasSettings(window_px=448, size_px=448), impression(3).image
    canvas = make_canvas(print_of(image), minutiae_of(image), settings)
    batch = stack([canvas] * 3, ("image", "mask", "ridge_field")) | {"finger": np.arange(3)}
    moves = AugmentationConfig(rotation_deg=90, scale=0.1, distortion_px=14, reshape_fingers=0.1)
    moved = augmented(jax.random.key(2), batch, moves, settings, method)
    for image, mask, field in zip(moved["image"], moved["mask"], moved["ridge_field"], strict=True):
        print_ = print_of(image)
        cells = np.s_[1:224:2, 1:224:2]
        both = mask & print_.mask[cells]
        turn = np.exp(2j * (field[..., 0] * np.pi / 256 - print_.ridges.normal_rad[cells]))
        assert np.median(np.abs(np.angle(turn[both]))) / 2 < np.radians(2)
        found = 1000 * ridge_frequency(print_.ridges, print_.mask)[cells]
        assert np.median(np.abs(np.log(field[both, 2] / found[both]))) < 0.025


@pytest.mark.slow
def test_the_prints_of_one_finger_are_reshaped_alike(shards):
    batch = batch_of(shards, False).rows([0] * 16)
    batch |= {"finger": np.arange(8).repeat(2)}
    changes = AugmentationConfig(reshape_fingers=0.2)
    images = np.asarray(augment(jax.random.key(0), batch, changes, shards.settings)[0])
    np.testing.assert_array_equal(images[::2], images[1::2])
    assert len(np.unique(images, axis=0)) == 8


def test_a_finger_is_bent_as_one_and_its_mirror_image_is_another_finger():
    batch = stack([canvas_parts(number) for number in (0, 0, 0, 0, 1, 1, 1, 1)], ("minutiae",))
    batch |= {"finger": np.array([0, 0, 7, 7, 1, 1, 2, 2])}
    settings, stored = CanvasSettings(), batch["minutiae"]

    def changed(**keys):
        config = AugmentationConfig(**keys)
        move = functools.partial(augmentation.augment, augmentation=config, settings=settings)
        found = jax.jit(lambda b: move(jax.random.key(0), b).only(["minutiae", "finger"]))
        return jax.device_get(found(batch))

    bent = changed(reshape_px=8)["minutiae"][..., :20, :2]
    np.testing.assert_array_equal(bent[::2], bent[1::2])
    assert 0.5 < np.abs(bent[0] - bent[2]).mean() < 10

    rivals, there = changed(mirrored_every=4), batch["present"][4]
    assert rivals["finger"].tolist() == [0, 0, 7, 7, 1, 1, -2, -2]
    np.testing.assert_allclose(rivals["minutiae"][4, there, :2], stored[4, there, :2], atol=1e-3)
    (x, y, angle, _), (own_x, own_y, own_angle, _) = (
        rivals["minutiae"][6, there].T,
        stored[4, there].T,
    )
    np.testing.assert_allclose([x, y], [settings.size_px - 1 - own_x, own_y], atol=1e-3)
    np.testing.assert_allclose(np.exp(1j * angle), -np.exp(-1j * own_angle), atol=1e-4)


@pytest.mark.slow
def test_a_tpu_augments_as_other_devices_do():
    changes = AugmentationConfig(**fpvit.load_config(recipes.on_pairs()).augmentation)
    batch = stack([canvas_parts(0)] * 4, ("image", "mask", "ridge_field", "minutiae"))
    batch |= {"finger": np.arange(4)}
    ours, theirs = (
        augmented(jax.random.key(3), batch, changes, CanvasSettings(), method)
        for method in ("matmul", "gather")
    )
    for part in ("minutiae", "present", "map"):
        np.testing.assert_allclose(ours[part], theirs[part], atol=1e-4)
    assert (ours["mask"] != theirs["mask"]).mean() < 0.002
    for one, other, stored in zip(ours["image"], theirs["image"], batch["image"], strict=True):
        assert np.corrcoef(one.ravel(), other.ravel())[0, 1] > 0.99
        assert np.corrcoef(one.ravel(), stored.ravel())[0, 1] < 0.5
