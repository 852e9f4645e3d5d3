import io
import os
import struct
import sys
import zlib

import numpy as np
import pytest
import tifffile
import tiny
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from mmretrieval.data import pictures
from mmretrieval.data.formats import without_raw_twins
from mmretrieval.data.pictures import read_picture
from mmretrieval.errors import UnreadableError


def difference(first, second):
    return np.abs(np.asarray(first, dtype=int) - np.asarray(second, dtype=int)).mean()


def tagged(image, orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return tiny.encoded(image, kind, exif=exif)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pictures_come_out_upright_once(orientation, kind):
    stored = tiny.picture(0)
    stored.getexif()[0x0112] = orientation
    expected = ImageOps.exif_transpose(stored)
    seen = read_picture(tagged(tiny.picture(0), orientation, kind))
    assert seen.size == expected.size
    assert difference(seen, expected) < 5
    assert difference(read_picture(seen), seen) == 0


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"])
def test_formats_are_told_by_content(kind, tmp_path):
    file = tmp_path / "misnamed.jpg"
    file.write_bytes(tiny.encoded(tiny.picture(1), kind))
    assert difference(read_picture(file), tiny.picture(1)) < 10


def test_transparency_is_shown_on_white():
    image = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    image.putpixel((1, 0), (0, 0, 0, 128))
    assert np.asarray(read_picture(tiny.encoded(image, "PNG")))[0, :, 0].tolist() == [255, 127]


def test_sixteen_bit_greys_are_scaled():
    image = Image.fromarray(np.array([[0, 0x8080, 0xFFFF]], np.uint16))
    assert np.asarray(read_picture(tiny.encoded(image, "PNG")))[0, :, 0].tolist() == [0, 128, 255]


def test_colour_profiles_are_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"gXYZ", b"rXYZ").replace(b"____", b"gXYZ")
    red = Image.new("RGB", (4, 4), "red")
    assert difference(read_picture(tiny.encoded(red, "PNG", icc_profile=swapped)), Image.new("RGB", (4, 4), "lime")) < 2
    for harmless in (srgb, b"not a profile"):
        assert difference(read_picture(tiny.encoded(red, "PNG", icc_profile=harmless)), red) == 0


@given(
    width=st.integers(1, 900),
    height=st.integers(1, 900),
    at_least=st.integers(1, 200),
    kind=st.sampled_from(["JPEG", "BMP"]),
)
def test_reduced_decoding_keeps_what_was_asked_for(width, height, at_least, kind):
    side = min(read_picture(tiny.encoded(Image.new("RGB", (width, height)), kind), at_least=at_least).size)
    assert min(at_least, width, height) <= side <= 4 * at_least


@given(mode=st.sampled_from(["RGBA", "LA", "P", "PA", "1", "I;16", "I", "F", "LAB"]), at_least=st.integers(1, 30))
def test_working_in_bands_changes_no_pixel(mode, at_least):
    image = Image.frombytes(mode, (37, 53), np.random.default_rng(0).integers(0, 64, 8000, np.uint8).tobytes())
    if mode[0] == "P":
        image.putpalette(bytes(range(256)) * 3)
    whole = read_picture(image, at_least=at_least)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pictures, "_BAND_PIXELS", 100)
        assert read_picture(image, at_least=at_least).tobytes() == whole.tobytes()
    assert difference(whole, read_picture(image).reduce(max(1, 37 // (2 * at_least)))) == 0


def test_a_png_with_an_editors_history():
    history = PngImagePlugin.PngInfo()
    history.add_itxt("XML:com.adobe.xmp", "x" * 3_000_000, zip=True)
    assert difference(read_picture(tiny.encoded(tiny.picture(0), "PNG", pnginfo=history)), tiny.picture(0)) == 0


def camera_raw(preview, orientation, kind="DNG"):
    """As cameras lay it out: a black thumbnail first, and below it a JPEG preview and the data of a grey scene."""
    tags = [(271, "s", 0, "NIKON"), (272, "s", 0, "NIKON D750"), (274, "H", 1, orientation)]
    tags += [(50706, "B", 4, (1, 4, 0, 0))] if kind == "DNG" else []
    mosaic = [(33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2))]
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as tiff:
        tiff.write(np.zeros((12, 16, 3), np.uint8), subfiletype=1, subifds=2 if preview else 1, extratags=tags)
        if preview:
            strip = np.frombuffer(tiny.encoded(preview).ljust(3 * preview.width * preview.height, b"\0"), np.uint8)
            tiff.write(strip.reshape(preview.height, preview.width, 3), subfiletype=1)
        tiff.write(np.full((96, 128), 2000, np.uint16), photometric="cfa", extratags=mosaic)
    if preview:  # tifffile cannot write a JPEG itself without another package.
        file.seek(0)
        with tifffile.TiffFile(file) as tiff:
            tiff.pages[0].pages[0].tags["Compression"].overwrite(7)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["DNG", "NEF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_camera_raw_is_its_preview_upright(orientation, kind):
    seen = read_picture(camera_raw(tiny.picture(0), orientation, kind))
    assert difference(seen, read_picture(tagged(tiny.picture(0), orientation, "JPEG"))) == 0


def test_a_preview_that_is_upright_already_is_not_turned():
    assert read_picture(camera_raw(tiny.picture(0, (48, 64)), 6)).size == (48, 64)


def test_camera_raw_with_only_a_thumbnail_is_developed():
    seen = read_picture(camera_raw(None, 6))
    assert seen.size == (48, 64)
    assert np.mean(seen) > 50


def test_camera_raw_without_the_extra_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "rawpy", None)
    with pytest.raises(UnreadableError, match=r"mmretrieval\[raw\]"):
        read_picture(camera_raw(tiny.picture(0), 1))


def test_a_cameras_plain_tiff_is_not_raw():
    tiff = tiny.encoded(tiny.picture(0), "TIFF", tiffinfo={271: "NIKON"})
    assert difference(read_picture(tiff), tiny.picture(0)) == 0


def test_a_jpeg_stands_for_its_raw_twin():
    assert without_raw_twins(["a.NEF", "a.JPG", "b.v1.dng", "b.jpg"]) == ["a.JPG", "b.v1.dng", "b.jpg"]


def test_a_given_image_is_left_unchanged():
    image = tiny.picture(0)
    image.info["note"] = "kept"
    read_picture(image, at_least=8)
    assert (image.size, image.info) == ((64, 48), {"note": "kept"})


def claiming_size(width, height):
    data = tiny.encoded(Image.new("L", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not a picture"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not a picture"),
        (tiny.encoded(tiny.picture(0, (256, 256)))[:2000], "truncated"),
        (claiming_size(20_000, 20_000), "300 megapixels"),
        (claiming_size(90_000, 90_000), "300 megapixels"),
        (claiming_size(100_000_000, 1), "500,000 pixels on a side"),
        (b"FUJIFILMCCD-RAW " + bytes(999), "camera RAW that is damaged"),
    ],
    ids=range(8),
)
def test_unreadable_pictures_are_named_with_the_reason(data, cause, tmp_path):
    (tmp_path / "bad.jpg").write_bytes(data)
    with pytest.raises(UnreadableError, match=rf"bad\.jpg: .*{cause}"):
        read_picture(tmp_path / "bad.jpg")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    with pytest.raises(UnreadableError):
        read_picture(tmp_path / "pipe.jpg")
