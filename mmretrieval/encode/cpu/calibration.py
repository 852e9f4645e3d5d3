"""The fixed pictures and texts that an engine is calibrated on, and the others that it is checked on.

They never come from a user's data, so that vectors do not depend on which folder was indexed first. A change here
needs a new `ENGINE_VERSION`.
"""

import numpy as np

from mmretrieval.data.examples import example_pictures
from mmretrieval.data.pictures import read_picture
from mmretrieval.models.preprocess import fit_picture
from mmretrieval.models.spec import Preprocess

CALIBRATION_TEXTS = (
    "dog",
    "sunset",
    "wedding cake",
    "a photo of a bicycle.",
    "a blurry photo of the old lighthouse.",
    "a drawing of an oak tree.",
    "Two children are building a sandcastle while their grandmother watches .",
    "a man in a yellow raincoat waits at a tram stop",
    "A woman climbs a frozen waterfall with two axes.",
    "screenshot of a spreadsheet with red numbers",
    "receipt, crumpled, 12.50 EUR",
    "IMG_2041 birthday party 2019",
    "Men's waterproof hiking boots, size 44 - free delivery!",
    "aerial view of rice terraces in the morning fog",
    "three pigeons on a rusty balcony railing",
    "a bowl of noodle soup with egg, scallions and chili oil on a wooden table",
    "black and white portrait of an old fisherman",
    "map of the night sky",
    "where did I park the car?",
    "The crowd cheers as a goalkeeper dives to the left, missing the ball by inches, under bright stadium lights.",
    "ein roter Traktor auf einem verschneiten Feld",
    "un marché aux fleurs sous la pluie",
    "雪山下的一座小木屋",
    "кошка спит на подоконнике",
)
CHECK_TEXTS = (
    "horse",
    "kitchen sink",
    "a close-up photo of a beetle.",
    "A girl in a striped shirt jumps over a puddle .",
    "passport scan",
    "my brother's motorbike & helmet (2021)",
    "An empty railway platform at night, lit by a single lamp, with snow falling on the tracks and a clock above.",
    "Vintage brass desk lamp, 1950s",
    "people laughing around a campfire",
    "un gato negro en el tejado",
    "海边的日落",
    "  Café “Zürich” — it’s OPEN!  ",
)


def pictures(preprocess: Preprocess) -> tuple[np.ndarray, np.ndarray]:
    """Pixels [n, height, width, 3] to calibrate on, and those of other pictures to check on."""
    pixels = np.stack([fit_picture(read_picture(path), preprocess) for path in example_pictures()])
    checked = np.arange(len(pixels)) % 5 % 2 == 1
    return pixels[~checked], pixels[checked]
