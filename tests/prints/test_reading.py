import gzip
import io
import os
import struct
import tarfile
import zlib

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image
from scipy.io import savemat

import fpvit
from fpvit.base.errors import InputError
from fpvit.data_prep.layouts import ListingOptions, list_prints
from fpvit.front_ends.resolver import find_sources
from fpvit.prints.files import read_print, walk
from fpvit.prints.scans import UnusableImage
from tests.containers import encoded, iso_2005, tagged, transaction, type_14
from tests.support import minutiae_of, paired, save, touch


def shuffled_palette(grey):
    shades = np.random.default_rng(0).permutation(256).astype(np.uint8)
    image = Image.fromarray(np.argsort(shades).astype(np.uint8)[grey])
    image.putpalette(shades.repeat(3).tobytes())
    return image


def ink_on_clear_film(grey):
    return Image.fromarray(np.dstack([np.zeros((*grey.shape, 3), np.uint8), 255 - grey]))


def in_mode(mode):
    return lambda grey: Image.fromarray(grey).convert(mode)


def deep(dtype):
    return lambda grey: Image.fromarray((grey.astype(np.uint16) * 257).astype(dtype))


LOSSLESS = {
    "grey.png": (in_mode("L"), {}),
    "raw.tif": (in_mode("L"), {}),
    "lzw.TIFF": (in_mode("L"), {"compression": "tiff_lzw"}),
    "palette.tif": (shuffled_palette, {}),
    "grey.BMP": (in_mode("L"), {}),
    "palette.bmp": (shuffled_palette, {}),
    "grey.pgm": (in_mode("L"), {}),
    "grey.jp2": (in_mode("L"), {}),
    "rgb.png": (in_mode("RGB"), {}),
    "rgba.Png": (in_mode("RGBA"), {}),
    "grey_alpha.png": (in_mode("LA"), {}),
    "film.png": (ink_on_clear_film, {}),
    "palette.png": (shuffled_palette, {}),
    "deep.png": (deep("<u2"), {}),
    "deep.pgm": (deep("<u2"), {}),
    "deep.tif": (deep("<u2"), {}),
    "big_endian.tif": (deep(">u2"), {}),
    "float.tif": (lambda grey: Image.fromarray(grey / np.float32(255)), {}),
    "really_a_png.jpg": (in_mode("L"), {"format": "PNG"}),
}


@pytest.mark.parametrize("name", LOSSLESS)
def test_every_lossless_copy_reads_the_same(name, grey, tmp_path):
    convert, options = LOSSLESS[name]
    scan = read_print(save(convert(grey), tmp_path / name, **options))
    np.testing.assert_array_equal(scan.grey, grey / np.float32(255))
    assert not scan.like_photo


@pytest.mark.parametrize("name", ["print.jpg", "print.wsq", "twelve_bits.png"])
def test_other_copies_give_nearly_the_same_minutiae(name, grey, tmp_path):
    image = grey.astype(np.uint16) * 16 if name.endswith("png") else grey
    copy = minutiae_of(255 * read_print(save(image, tmp_path / name)).grey)
    original = minutiae_of(grey)
    assert len(paired(original, copy, 4)[0]) >= 0.85 * max(len(original), len(copy))


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_exif_orientation_is_applied(suffix, grey, tmp_path):
    assert grey.shape[0] != grey.shape[1]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    scan = read_print(
        save(np.rot90(grey), tmp_path / f"turned.{suffix}", exif=exif, dpi=(500, 600))
    )
    np.testing.assert_array_equal(scan.grey, grey / np.float32(255))
    assert np.round(scan.header_ppi).tolist() == [600, 500]


@pytest.mark.parametrize("suffix", ["png", "tif", "bmp", "jpg", "pgm", "jp2", "wsq"])
@pytest.mark.parametrize("kept", [0, 0.002, 0.5])
def test_a_truncated_file_is_refused(suffix, kept, grey, tmp_path):
    path = save(grey, tmp_path / f"print.{suffix}")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(UnusableImage, match=r"damaged|not a PNG"):
        read_print(path)


@pytest.mark.parametrize("side", [8001, 12_000, 60_000])
def test_a_huge_image_is_refused_from_its_header_alone(side, tmp_path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    (tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))
    with pytest.raises(UnusableImage, match="limit is 64 megapixels"):
        read_print(tmp_path / "huge.png")


def test_a_tiff_of_several_pages_is_not_quietly_cut_to_one(grey, tmp_path):
    path = save(grey, tmp_path / "two.tif", save_all=True, append_images=[Image.fromarray(grey)])
    with pytest.raises(UnusableImage, match="several pages"):
        read_print(path)


def test_images_are_found_in_any_case_among_stray_files(tmp_path):
    touch(tmp_path, "a.PNG", "b.v2.Tif", "in/c.WSQ", "Thumbs.db", "._a.PNG", "a.overlay.png")
    touch(tmp_path, ".ipynb_checkpoints/a.png", "__MACOSX/d.png", "notes.txt")
    (tmp_path / "in" / "loop").symlink_to(tmp_path)
    assert [source.name for source in find_sources(tmp_path)] == ["a", "b.v2", "in/c"]


def test_two_files_with_one_name_are_an_error(tmp_path):
    with pytest.raises(InputError, match="both be named 'a'"):
        find_sources([touch(tmp_path, "a.png", "a.tif")])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_tiff_in_which_white_is_zero(dtype, grey, tmp_path):
    ink = (255 - grey).astype(dtype) * (np.iinfo(dtype).max // 255)
    tifffile.imwrite(tmp_path / "a.tif", ink, photometric="miniswhite")
    np.testing.assert_allclose(read_print(tmp_path / "a.tif").grey, grey / 255, atol=1e-6)


def test_the_resolution_in_a_wsq_comment(grey, tmp_path):
    content = save(grey, tmp_path / "a.wsq").read_bytes()
    comment = b"NIST_COM 2\nPPI 1000\n"
    marked = b"\xff\xa8" + struct.pack(">H", len(comment) + 2) + comment
    (tmp_path / "a.wsq").write_bytes(content[:2] + marked + content[2:])
    assert read_print(tmp_path / "a.wsq").header_ppi == (1000, 1000)


def test_a_wsq_file_that_claims_a_huge_size_is_not_decoded(grey, tmp_path):
    content = bytearray(save(grey[:128, :128], tmp_path / "a.wsq").read_bytes())
    struct.pack_into(">2H", content, content.index(b"\xff\xa2") + 6, 7900, 7900)
    (tmp_path / "a.wsq").write_bytes(content)
    with pytest.raises(UnusableImage, match="cannot hold a print of 7900 x 7900"):
        read_print(tmp_path / "a.wsq")


def test_an_unreadable_subfolder_is_passed_over(tmp_path, monkeypatch, caplog):
    def scandir(path, real=os.scandir):
        if str(path).endswith("lost+found"):
            raise PermissionError(13, "Permission denied", str(path))
        return real(path)

    touch(tmp_path, "a.png", "lost+found/b.png")
    monkeypatch.setattr(os, "scandir", scandir)
    assert list(walk(tmp_path)) == ["a.png"]
    assert "lost+found: Permission denied" in caplog.text
    with pytest.raises(PermissionError):
        list(walk(tmp_path / "lost+found"))


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def tar_of(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.png"))


def with_compression(code):
    """Returns a TIFF file that claims a compression which Pillow does not know."""
    plain = struct.pack("<2HIH", 259, 3, 1, 1)
    return encoded(TINY, "TIFF").replace(plain, plain[:-2] + struct.pack("<H", code))


TINY = np.arange(64, dtype=np.uint8).reshape(8, 8)
OTHER_KINDS = {
    "a GIF image": lambda: encoded(TINY, "GIF"),
    "a WebP image": lambda: encoded(TINY, "WEBP"),
    "a PDF document": lambda: encoded(TINY, "PDF"),
    "a NumPy array": lambda: written(lambda file: np.save(file, TINY)),
    "a zip file": lambda: written(lambda file: np.savez(file, TINY)),
    "a MATLAB": lambda: written(lambda file: savemat(file, {"a": TINY})),
    "a compressed archive": lambda: gzip.compress(encoded(TINY)),
    "a tar archive": lambda: written(tar_of),
    "transaction in XML": lambda: b"<?xml?>\n<itl:NISTBiometricInformationExchangePackage/>",
    "another trait": lambda: b"FAC\x00010\x00" + bytes(50),
    "a GIF image,": lambda: iso_2005([(1, encoded(TINY, "GIF"))], (8, 8), compression=5),
    "a TIFF image whose": lambda: written(lambda f: tifffile.imwrite(f, TINY.astype(float))),
    "a TIFF image whose pixels": lambda: with_compression(34712),  # This is JPEG 2000.
    "a JPEG image whose": lambda: encoded(TINY, "JPEG").replace(
        b"\xff\xc0\0\x0b\x08", b"\xff\xc1\0\x0b\x0c"
    ),
    "a BMP image whose": lambda: (data := encoded(TINY, "BMP"))[:30] + b"\5" + data[31:],
    "record of version 025": lambda: b"FIR\x00025\x00" + (50).to_bytes(6) + bytes(36),
    "record of version 020": lambda: b"FIR\x00020\x00" + (50).to_bytes(6) + bytes(36),
    "latent prints .Type-13": lambda: transaction(tagged(13, {3: 4}, data=encoded(TINY))),
}


@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_a_file_of_another_kind_is_named_and_not_called_damaged(kind):
    with pytest.raises(UnusableImage, match=kind) as error:
        read_print(OTHER_KINDS[kind]())
    assert "does not read" in str(error.value) and "damaged" not in str(error.value)


@pytest.mark.parametrize("suffix", [".an2k", ".DAT", ""])
def test_a_folder_of_agency_files_with_any_extension(suffix, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}{suffix}").write_bytes(transaction(type_14(TINY, 2)))
    sources = find_sources(touch(tmp_path, "notes.txt"))
    assert [source.part for source in sources] == ["right-index"] * 2
    assert (
        len({entry.label.finger for entry in list_prints(tmp_path, ListingOptions()).entries}) == 2
    )


def test_an_alpha_channel_never_erases_the_ridges(grey):
    def read(colour, alpha):
        return 255 * read_print(encoded(np.dstack([colour, alpha]).astype(np.uint8))).grey

    pale, left = 128 + grey // 2, np.arange(grey.shape[1]) < 100 + 0 * grey
    for alpha in (pale // 2, 0 * grey):
        np.testing.assert_allclose(read(pale, alpha), pale, atol=1e-3)
    # What is cut away is white, whatever lies under it.
    np.testing.assert_allclose(read(grey * left, 255 * left), np.where(left, grey, 255), atol=1e-3)
    np.testing.assert_allclose(read(grey, 0 * grey + 51), 204 + grey / 5, atol=1)
    with pytest.raises(UnusableImage, match="only in its alpha channel"):
        read(0 * grey + 255, grey)


@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        ("faults/alpha/grey_alpha.png", "faults/alpha/same_print.jpg", {"ppi": 250}),
        ("formats/ansi381/ansi381.fir", "formats/ansi381/same_print.png", {}),
        (
            "formats/packed/256x288_4bit.raw",
            "formats/ansi381/same_print.png",
            {"raw_size": "256x288"},
        ),
    ],
)
def test_real_files_match_their_plain_copies(first, second, options, real_data):
    assert fpvit.compare(real_data / first, real_data / second, far=1e-6, **options).match
