"""Decodes an image to a scan, chooses its resolution and brings it to 500 ppi."""

import io
import re
import warnings
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Literal

import numpy as np
import wsq  # noqa: F401  This import registers the WSQ format with Pillow.
from jaxtyping import Float
from PIL import ExifTags, Image, ImageOps, Jpeg2KImagePlugin, TiffImagePlugin  # noqa: F401  Else Pillow loads every plugin.

from fpvit.base.errors import InputError

MAX_MEGAPIXELS = 64
MAX_FILE_BYTES = 512 << 20
_FORMATS = ("PNG", "TIFF", "BMP", "JPEG", "PPM", "JPEG2000", "WSQ")
_DARKEST_WHITE = 4  # An image from 0 to 255 with no brighter pixel is too faint to be read.
_LEAST_CONTRAST_KEPT = 0.9
_TOO_LARGE = f"the limit is {MAX_MEGAPIXELS} megapixels. Crop it to one finger"

# Users bring these kinds of file too. Each is named by its first bytes, and none is read.
_CONVERT, _UNPACK = "Save the print as a PNG file", "Unpack it first"
_EXPORT = "Export the print from its program as a PNG file"
_OTHER_KINDS = (
    (rb"GIF8[79]a", "a GIF image", _CONVERT),
    (rb"RIFF....WEBP", "a WebP image", _CONVERT),
    (rb"....ftyp(hei|hev|mif1|msf1|avi[fs])", "a HEIF or AVIF image", _CONVERT),
    (rb"\xff\x0a|\0\0\0\x0cJXL ", "a JPEG XL image", _CONVERT),
    (rb"\xff\xd8(\xff\xe8.{,200})?\xff\xf7", "a JPEG-LS image", _CONVERT),
    (rb"P7\s+(#|WIDTH)", "a PAM image", _CONVERT),
    (rb"8BPS\0", "a Photoshop document", _CONVERT),
    (rb".{128}DICM\x02", "a DICOM image", _CONVERT),
    (rb"288\0{5}", "a NIST IHead image", _CONVERT),
    (rb"%PDF-", "a PDF document", "Take the scan out of it at its full resolution"),
    (rb"\x93NUMPY", "a NumPy array", "Load it in Python, and give the array"),
    (rb"MATLAB \d\.\d MAT|\x89HDF", "a MATLAB or HDF5 file", _CONVERT),
    (rb"PK\x03\x04", "a zip file or an office document", "Take the prints out of it"),
    (rb"\x1f\x8b\x08|BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a", "a compressed archive", _UNPACK),
    (rb".{257}ustar {0,2}\0", "a tar archive", _UNPACK),
    (rb"SQLite format 3", "a database", "Give a gallery only where one is asked for"),
    (
        rb"(\xef\xbb\xbf)?\s*<.*NISTBiometricInformationExchangePackage",
        "an ANSI/NIST-ITL transaction in XML",
        "Export it in the traditional encoding",
    ),
    (rb"(\xef\xbb\xbf)?\s*<(\?xml|svg|!(?i:doctype))", "an XML or HTML document", _EXPORT),
    (rb'(\xef\xbb\xbf)?\s*\{\s*"', "a JSON document", _EXPORT),
    (rb"FS[PK]\0\d\d\d\0", "an ISO 19794 record of finger patterns", _EXPORT),
    (rb"(FAC|IIR|VIR|SDI|HND)\0\d\d\d\0", "an ISO 19794 record of another trait", "Give a finger"),
)
HEAD_BYTES = 1024  # These are enough to tell all those kinds.
# Pillow has no class of error for a valid file that uses a feature which it lacks.
_LACKING = re.compile(r"unsupported|not supported|cannot handle|unknown pixel mode", re.IGNORECASE)

PPI = 500
# This range leaves out the 1, 72 and 96 that software writes by default.
MIN_PPI, MAX_PPI = 200, 5000

InMemory = Image.Image | np.ndarray

MIN_SIDE_PX, MAX_SIDE_PX = 32, 2500  # At 500 ppi, these are 1.6 mm and 127 mm.


class Notice(StrEnum):
    """A notice is a doubt about a readable image. Its value is the text that the user sees."""

    ASSUMED_PPI = "no resolution given or in the header, so 500 ppi is assumed; --ppi sets it"
    COARSE_RIDGES = "the ridges are too far apart for the resolution in use; try a higher --ppi"
    FINE_RIDGES = "the ridges are too close for the resolution in use; try a lower --ppi"
    INVERTED = "looks inverted; fpvit expects dark ridges on a light background"
    PHOTO = "looks like a camera photo; fpvit expects a contact print of known resolution"


class UnusableImage(InputError):
    """This error means that an image yields no print. A command for many lists it and goes on."""


class UnknownFormat(UnusableImage):
    """This error means that a file is in none of the image formats."""


@dataclass(frozen=True)
class Scan:
    """A scan holds the grey pixels of an image, at the resolution of its file."""

    grey: Float[np.ndarray, "height width"]  # 0 is black and 1 is white.
    header_ppi: tuple[float, float] | None = None  # The horizontal resolution comes first.
    like_photo: bool = False


@dataclass(frozen=True)
class Resolution:
    """A resolution holds a scan's pixels per inch, and says where that figure came from."""

    x_ppi: float
    y_ppi: float
    source: Literal["given", "header", "assumed"]

    @property
    def mean_ppi(self) -> float:
        """The resolution of square pixels that have the same area."""
        return (self.x_ppi * self.y_ppi) ** 0.5

    def __str__(self) -> str:
        x, y = f"{self.x_ppi:.0f}", f"{self.y_ppi:.0f}"
        return f"{x if x == y else f'{x} x {y}'} ppi ({self.source})"


def file_bytes(file: Path | bytes) -> bytes:
    """Returns the content of a print's file, and refuses one that is missing or too large."""
    try:
        if (len(file) if isinstance(file, bytes) else file.stat().st_size) <= MAX_FILE_BYTES:
            return file if isinstance(file, bytes) else file.read_bytes()
    except FileNotFoundError:
        raise UnusableImage("no such file") from None
    except Exception as error:  # A bucket's client has errors of its own.
        raise UnusableImage(f"the file is damaged or unreadable ({error})") from error
    raise UnusableImage(f"the file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")


def decode_image(content: bytes | memoryview) -> Scan:
    """Decodes the content of an image file, and raises `UnusableImage` if it cannot."""
    try:
        file = io.BytesIO(content)
        # Pillow warns of odd metadata and of sizes that our own, lower limit refuses.
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=_FORMATS) as image:
            if image.format == "WSQ":
                # The decoder would spend minutes on the empty pixels that a damaged size adds.
                if image.width * image.height > max(4_000_000, 1000 * len(content)):
                    raise UnusableImage(
                        f"the file is blank or damaged: {len(content):,} bytes cannot hold a "
                        f"print of {image.width} x {image.height} px"
                    )
                image.info["dpi"] = (_wsq_ppi(bytes(content[:1024])),) * 2
            if image.format == "PNG":
                _verify_png(content)
            return scan_of(image)
    except UnusableImage:
        raise
    except Image.DecompressionBombError:
        raise UnusableImage(f"the image is too large; {_TOO_LARGE}") from None
    except Exception as error:  # Decoders raise anything, a bare Exception included.
        raise _why_undecoded(content, error) from error


def other_kind(content: bytes | memoryview) -> str:
    """Says what a file is and what to do, if it is of a known kind that fpvit does not read."""
    for start, kind, remedy in _OTHER_KINDS:
        if re.match(start, content[:HEAD_BYTES], re.DOTALL):
            return f"it is {kind}, which fpvit does not read. {remedy}"
    return ""


def image_format_of(content: bytes | memoryview) -> str:
    """Names the format that fpvit reads with whose signature a file begins, if there is one."""
    start = bytes(content[:16])
    Image.preinit()
    return next((name for name in _FORMATS if (test := Image.OPEN[name][1]) and test(start)), "")


def scan_in_memory(image: InMemory) -> Scan:
    """Converts a Pillow image or an array to a scan, which shares no memory with it."""
    if isinstance(image, np.ndarray):
        return _scan_of_array(image)
    try:
        return scan_of(image)
    except UnusableImage:
        raise
    except Exception as error:  # Pillow decodes on first use, and decoders raise anything.
        raise UnusableImage(f"the image is damaged, or its file is closed ({error})") from error


def require_small_enough(width: int, height: int) -> None:
    """Refuses an image with more than `MAX_MEGAPIXELS`."""
    if width * height > MAX_MEGAPIXELS * 1_000_000:
        raise UnusableImage(f"the image is {width} x {height} px; {_TOO_LARGE}")


def scan_of(image: Image.Image) -> Scan:
    """Converts a Pillow image to a scan. It is turned upright, and loses any transparency."""
    require_small_enough(image.width, image.height)
    if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
        raise UnusableImage("the TIFF file has several pages. Save each print as its own file")
    exif = image.getexif()
    from_camera = ExifTags.Base.ExposureTime in exif.get_ifd(ExifTags.IFD.Exif)
    ppi = tuple(map(float, image.info.get("dpi", (0, 0))))
    if exif.get(ExifTags.Base.Orientation, 1) >= 5:  # These four orientations swap the axes.
        ppi = ppi[::-1]
    white_is_zero = exif.get(ExifTags.Base.PhotometricInterpretation) == 0
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        grey = deep_grey(np.asarray(image))  # Pillow inverts only up to 8 bits.
        return Scan(1 - grey if white_is_zero else grey, (ppi[0], ppi[1]), from_camera)
    if image.has_transparency_data:
        image = _opaque(image.convert("RGBA"))
    grey = np.asarray(image.convert("L")) / np.float32(255)
    return Scan(grey, (ppi[0], ppi[1]), from_camera or _skin_coloured(image))


def deep_grey(values: np.ndarray) -> np.ndarray:
    """Scales pixel values of any depth to the range from 0 to 1.

    Sensors put 10 or 12 bits in a 16-bit file, so the bits that are in use decide what is white.
    """
    if not np.isfinite(values).all():
        raise UnusableImage("the image has pixels that are not numbers")
    top = float(values.max())
    if values.dtype.kind == "f" and (top < _DARKEST_WHITE or np.quantile(values, 0.999) <= 1.25):
        # Resampling and sharpening leave some pixels of an image from 0 to 1 a little above 1.
        if top > 1 and np.quantile(values, 0.9) > 1.25:
            raise UnusableImage(
                f"its values run from {values.min():g} to {top:g}. Give them from 0 to 1, or "
                "from 0 to 255"
            )
        return np.minimum(values, 1).astype(np.float32)
    white = (1 << max(8, int(top).bit_length())) - 1
    return values.astype(np.float32) / np.float32(white)


def check_ppi(ppi: float | None) -> None:
    """Refuses a resolution that is given but is not plausible for a fingerprint."""
    if ppi is not None and not MIN_PPI <= ppi <= MAX_PPI:
        raise InputError(f"A resolution of {ppi:g} ppi is not between {MIN_PPI} and {MAX_PPI}.")


def choose_resolution(scan: Scan, ppi: float | None) -> Resolution:
    """Returns the given `ppi`, or else a plausible one from the header, or else 500 ppi."""
    check_ppi(ppi)
    if ppi is not None:
        return Resolution(ppi, ppi, "given")
    if scan.header_ppi and all(MIN_PPI <= value <= MAX_PPI for value in scan.header_ppi):
        # PNG and BMP count whole pixels a metre, which turns 500 into 499.999.
        return Resolution(round(scan.header_ppi[0]), round(scan.header_ppi[1]), "header")
    return Resolution(PPI, PPI, "assumed")


def is_one_image(shape: tuple[int, ...]) -> bool:
    """Tells whether a shape is height x width, with or without an axis of grey, RGB or RGBA."""
    return len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4))


def to_500_ppi(grey: np.ndarray, resolution: Resolution) -> np.ndarray:
    """Resamples an image to 500 ppi. Raises `UnusableImage` if its physical size is implausible."""
    height, width = grey.shape
    size = round(width * PPI / resolution.x_ppi), round(height * PPI / resolution.y_ppi)
    if min(size) < MIN_SIDE_PX or max(size) > MAX_SIDE_PX:
        raise UnusableImage(
            f"at {resolution} the image is {size[0] * 25.4 / PPI:.0f} x {size[1] * 25.4 / PPI:.0f} "
            f"mm, and each side must be {MIN_SIDE_PX * 25.4 / PPI:.1f} to "
            f"{MAX_SIDE_PX * 25.4 / PPI:.0f} mm. Give its true --ppi, or crop it to one finger"
        )
    if size == (width, height):
        return grey
    return np.asarray(Image.fromarray(grey).resize(size, Image.Resampling.LANCZOS))


def _why_undecoded(content: bytes | memoryview, error: Exception) -> UnusableImage:
    """Tells a file of another kind, and an image of a rare variety, from a damaged image."""
    if kind := other_kind(content):
        return UnusableImage(kind)
    if not (name := image_format_of(content)):
        return UnknownFormat("not a PNG, TIFF, BMP, JPEG, PGM, JPEG 2000 or WSQ image")
    if isinstance(error, Image.UnidentifiedImageError):
        try:  # `Image.open` does not pass on why the format's own class refused the header.
            with warnings.catch_warnings(action="ignore"):
                Image.OPEN[name][0](io.BytesIO(content), "")
        except Exception as cause:
            error = cause
    if _LACKING.search(str(error)) or (name == "TIFF" and isinstance(error.__cause__, KeyError)):
        return UnusableImage(
            f"it is a {name} image whose pixels or compression fpvit does not read ({error}). "
            f"{_CONVERT}"
        )
    return UnusableImage(f"the file is damaged or unreadable ({error})")


def _opaque(image: Image.Image) -> Image.Image:
    """Lays an RGBA image on white paper, unless that would erase the ridges of its colours.

    Some programs leave the alpha channel at zero, and some put a copy of the print there.
    """
    alpha, paper = image.getchannel("A"), Image.new("RGBA", image.size, "white")
    lowest, highest = alpha.getextrema()
    if lowest == highest == 0 or lowest == 255:
        return image
    laid = Image.alpha_composite(paper, image)
    step = 1 + image.height // 256
    grey, shown, cover = (
        np.asarray(one.convert("L"))[::step] / 255 for one in (image, laid, alpha)
    )
    if lowest != highest and grey.min() == 1:
        raise UnusableImage(
            "it is white, and has a picture only in its alpha channel. Save that channel as a "
            "grey image with dark ridges"
        )
    # An even veil would weaken each change of grey by just this much.
    changes = np.diff(grey) * np.minimum(cover[:, 1:], cover[:, :-1])
    if (changes * np.diff(shown)).sum() >= _LEAST_CONTRAST_KEPT * (changes**2).sum():
        return laid
    return Image.composite(image, paper, alpha.point(lambda value: 255 if value else 0))


def _verify_png(content: bytes | memoryview) -> None:
    """Checks the checksums of a PNG's pixels, which Pillow skips when it decodes them."""
    try:
        with Image.open(io.BytesIO(content), formats=["PNG"]) as image:
            image.verify()
    except (SyntaxError, OSError) as error:
        if "IDAT" in str(error):  # A fault that lies after the pixels does no harm.
            raise


def _wsq_ppi(content: bytes) -> int:
    """Returns the resolution in the NIST_COM comment at the start of a WSQ file, or else 0."""
    stated = re.search(rb"\nPPI (\d+)", content)
    return int(stated[1]) if stated else 0


def _skin_coloured(image: Image.Image) -> bool:
    """Tells whether the middle of the image is reddish, as in a photo of a finger."""
    if image.mode in ("1", "L"):
        return False
    sample = image.resize((32, 32), Image.Resampling.NEAREST).convert("RGB")
    red, green, blue = np.median(np.asarray(sample)[8:24, 8:24], axis=(0, 1))
    return bool(red - green > 20 and red - blue > 30)


def _scan_of_array(values: np.ndarray) -> Scan:
    require_small_enough(values.shape[1], values.shape[0])
    if not values.size:
        raise UnusableImage("the array is empty")
    if (lowest := values.min()) < 0:
        # Resampling and sharpening leave some pixels a little below 0.
        if values.dtype.kind != "f" or np.quantile(values, 0.01) < -0.05 * values.max():
            raise UnusableImage(
                f"the array has negative values, down to {lowest:g}. Give it with 0 for black, "
                "unnormalised"
            )
        values = np.maximum(values, 0)
    levels = values.astype(np.float32) if values.dtype == bool else deep_grey(values)
    if values.ndim == 2 or values.shape[2] == 1:
        return Scan(levels.reshape(values.shape[:2]))
    return scan_of(Image.fromarray(np.rint(255 * levels).astype(np.uint8)))
