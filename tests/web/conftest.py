import pytest
import tiny
from PIL import ExifTags, Image
from servers import client_of, serving

from mmretrieval import Index, update_index
from mmretrieval.web.library import Library


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    (folder / "photos").mkdir()
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Artist: "private"})
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2019:06:30 14:05:00"
    tiny.picture(100, (2400, 1200)).save(folder / "photos" / "sideways.jpg", exif=exif)
    tiny.picture(101).save(folder / "photos" / "changing.jpg")
    tiny.picture(102).save(folder / "photos" / "vanishing.jpg")
    tiny.write_colour_shard(folder / "colours.tar", 8)
    return folder


@pytest.fixture(scope="module")
def index(folder, model):
    update_index([folder / "photos", folder / "colours.tar"], folder / "index", model=model)
    with Index.open(folder / "index", model=model) as opened:
        yield opened


@pytest.fixture(scope="module")
def client(index, folder):
    """A client of a server whose environment asks Gradio for everything that a private library must not have."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("SHARE", "ANALYTICS_ENABLED", "RUN_HISTORY", "MCP_SERVER", "SSR_MODE", "VIBE_MODE"):
            patch.setenv(f"GRADIO_{name}", "True")
        patch.setenv("GRADIO_SERVER_NAME", "0.0.0.0")
        patch.setenv("GRADIO_ALLOWED_PATHS", str(folder))
        patch.setenv("GRADIO_ROOT_PATH", "/elsewhere")
        with serving(Library("photos", index)) as address, client_of(address) as client:
            yield client
