import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw
from scipy import ndimage

from fpvit.base.errors import InputError
from fpvit.front_ends.v1.stages import make_print, measure_period
from fpvit.prints.files import read_print
from fpvit.prints.scans import Notice, Scan, UnusableImage, choose_resolution
from tests.support import impression, minutiae_of, paired, pixel_mask, print_of, save


def resized(grey, x_factor, y_factor):
    size = round(grey.shape[1] * x_factor), round(grey.shape[0] * y_factor)
    return np.asarray(Image.fromarray(grey).resize(size, Image.Resampling.LANCZOS))


@pytest.mark.parametrize(
    ("given", "header", "expected"),
    [
        (569, (1000, 1000), "569 ppi (given)"),
        (None, (999.998, 999.998), "1000 ppi (header)"),
        (None, (500, 600), "500 x 600 ppi (header)"),
        (None, None, "500 ppi (assumed)"),
        *[(None, (tag, tag), "500 ppi (assumed)") for tag in (0, 1, 72, 96, float("nan"))],
    ],
)
def test_order_of_resolutions(given, header, expected):
    assert str(choose_resolution(Scan(np.zeros((1, 1)), header), given)) == expected


@pytest.mark.parametrize("ppi", [0, -500, 72, 1e6, float("nan")])
def test_an_impossible_resolution_is_an_error(ppi, grey):
    with pytest.raises(InputError, match="not between"):
        print_of(grey, ppi)


@pytest.mark.parametrize("dpi", [(1000, 1000), (569, 569), (500, 750)])
def test_a_header_brings_the_print_to_500_ppi(dpi, grey, tmp_path):
    path = save(resized(grey, dpi[0] / 500, dpi[1] / 500), tmp_path / "print.png", dpi=dpi)
    print_ = make_print(read_print(path))
    assert print_.grey.shape == grey.shape
    assert print_.notices == ()
    original = minutiae_of(grey)
    assert len(paired(original, minutiae_of(255 * print_.grey), 3)[0]) >= 0.9 * len(original)


def doubts(scan, ppi=500):
    try:
        return "; ".join(make_print(scan, ppi).notices)
    except UnusableImage as refusal:
        return str(refusal)


@pytest.mark.parametrize("number", range(6))
def test_notices_come_only_when_something_is_wrong(number):
    def of(image, ppi=500):
        return doubts(Scan(image / np.float32(255)), ppi)

    grey = impression(number).image
    assert of(grey) == ""
    assert of(grey, None) == Notice.ASSUMED_PPI
    assert of(255 - grey) == Notice.INVERTED
    assert Notice.COARSE_RIDGES in of(resized(grey, 2, 2))
    assert Notice.FINE_RIDGES in of(grey, 1000)


@pytest.mark.parametrize("period_px", [4.5, 9, 18, 30])
def test_measured_period_of_stripes(period_px):
    y, x = np.indices((300, 300))
    stripes = np.sin(2 * np.pi * (0.6 * x + 0.8 * y) / period_px)
    assert measure_period(stripes, 150, 150) == pytest.approx(period_px, rel=0.05)


def test_a_photo_is_told_by_skin_colour_or_by_camera_tags(grey, tmp_path):
    skin = (np.array([225, 170, 145]) * (0.7 + 0.3 * grey[..., None] / 255)).astype(np.uint8)
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.ExposureTime] = 0.01
    for path in save(skin, tmp_path / "skin.png"), save(grey, tmp_path / "camera.jpg", exif=exif):
        assert Notice.PHOTO in doubts(read_print(path))


def not_prints():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(400, 400))
    yield from {"white": 255 + 0 * noise, "black": 0 * noise, "flat": 128 + 0 * noise}.items()
    yield "nearly flat", 200 + 0.5 * noise
    yield "uniform noise", rng.integers(0, 256, noise.shape)
    for sigma in (1, 2, 3, 6):
        smooth = ndimage.gaussian_filter(noise, sigma)
        yield f"noise blurred by {sigma}", 128 + 40 * smooth / smooth.std()
    yield "coarse pixels", np.kron(rng.integers(0, 256, (80, 80)), np.ones((5, 5)))
    yield "dust", 255 * (rng.random(noise.shape) > 0.003)
    yield "gradient", np.tile(np.linspace(100, 140, 400), (400, 1))
    yield "empty frame", np.pad(np.full((360, 360), 240), 20)
    jpeg = io.BytesIO()
    Image.fromarray((200 + 6 * noise).astype(np.uint8)).save(jpeg, "JPEG", quality=20)
    yield "compressed noise", np.asarray(Image.open(jpeg))


@pytest.mark.parametrize("image", [pytest.param(image, id=name) for name, image in not_prints()])
def test_an_image_without_ridges_is_refused(image):
    with pytest.raises(UnusableImage, match=r"blank|no fingerprint ridges"):
        print_of(np.clip(np.rint(image), 0, 255))


@pytest.mark.parametrize("shape", [(1, 2), (8, 400), (2600, 40)])
def test_an_image_that_cannot_be_one_finger_is_refused(shape):
    with pytest.raises(UnusableImage, match="each side must be"):
        print_of(np.random.default_rng(0).integers(0, 256, shape))


def test_the_narrowest_image_of_sd302_is_a_print(grey):
    assert pixel_mask(print_of(grey[120:300, 160:211])).mean() > 0.9


@pytest.mark.parametrize("number", range(6))
def test_the_mask_is_the_contact_area(number):
    mask, contact = pixel_mask(print_of(impression(number).image)), impression(number).contact
    assert (mask & contact).sum() / (mask | contact).sum() > 0.9


def test_the_mask_keeps_faint_ridges_and_drops_borders_and_residue():
    def ink_of(made):
        return np.median(made.image[~made.contact]) - made.image

    clean = 0
    for number in range(12):
        made = impression(number)
        ink = ink_of(made) * np.where(np.arange(made.image.shape[1]) < 200, 1, 0.25)
        residue = 0.02 * np.roll(np.pad(ink_of(impression(number + 1)), 60), 90, 1)
        image = Image.fromarray(np.clip(220 - np.pad(ink, 60) - residue, 0, 255).astype(np.uint8))
        frame = (10, 10, image.width - 10, image.height - 10)
        ImageDraw.Draw(image).rectangle(frame, outline=0, width=5)
        mask, contact = pixel_mask(print_of(image)), np.pad(made.contact, 60)
        near, found = ndimage.binary_dilation(contact, iterations=20), minutiae_of(image)
        assert mask[:, 280:][contact[:, 280:]].mean() > 0.9
        assert near[found.y_px.astype(int), found.x_px.astype(int)].all()
        clean += not (mask & ~near).any()
    assert clean >= 10  # The limit in docs/models.md: a black frame close to the ridges.


def test_the_core_is_the_same_point_of_the_finger_in_each_impression():
    def core_on_skin(made):
        pose = print_of(made.image).pose
        return made.skin_at(np.array([complex(pose.x_px, pose.y_px)]))[0]

    gaps = [abs(core_on_skin(impression(n, 1)) - core_on_skin(impression(n, 2))) for n in range(12)]
    assert np.median(gaps) < 6
    assert np.mean(np.less(gaps, 20)) > 0.8


def test_the_real_1000_ppi_print(real_data):
    scan = read_print(real_data / "formats/ppi1000/img.jp2")
    print_ = make_print(scan)
    assert (print_.grey.shape, print_.notices) == ((504, 454), ())
    assert Notice.COARSE_RIDGES in doubts(scan, 500)
