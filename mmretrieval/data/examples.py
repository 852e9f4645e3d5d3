"""Pictures that are installed with scikit-image, whose documentation says where each comes from."""

from importlib.util import find_spec
from pathlib import Path

# A fixed list: the package also holds test patterns, and would download any picture that it does not ship.
_NAMES = (
    *("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png", "camera.png"),
    *("hubble_deep_field.jpg", "coins.png", "horse.png", "moon.png", "clock_motion.png", "brick.png"),
    *("grass.png", "gravel.png", "page.png", "text.png", "retina.jpg", "ihc.png", "color.png", "logo.png"),
)


def example_pictures() -> list[Path]:
    package = find_spec("skimage")  # Without importing it, which is slow.
    if package is None or package.origin is None:
        raise ModuleNotFoundError("scikit-image")
    return [Path(package.origin).parent / "data" / name for name in _NAMES]
