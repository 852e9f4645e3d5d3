import os
import struct
import zlib

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from mmretrieval.data.pictures import read_picture
from mmretrieval.errors import UnreadableError


def difference(first, second):
    return np.abs(np.asarray(first, dtype=int) - np.asarray(second, dtype=int)).mean()


def tagged(image, orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return tiny.encoded(image, kind, exif=exif)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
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


def test_a_given_image_is_left_unchanged():
    image = tiny.picture(0)
    image.info["note"] = "kept"
    read_picture(image, at_least=8)
    assert (image.size, image.info) == ((64, 48), {"note": "kept"})


def claiming_size(side):
    data = tiny.encoded(Image.new("L", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not a picture"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not a picture"),
        (tiny.encoded(tiny.picture(0, (256, 256)))[:2000], "truncated"),
        (claiming_size(20_000), "300 megapixels"),
        (claiming_size(90_000), "300 megapixels"),
    ],
    ids=range(6),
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
