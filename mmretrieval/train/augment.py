"""Random changes to a picture that leave what it shows the same."""

import math
import random

from PIL import Image, ImageEnhance

from mmretrieval.train.recipe import Recipe


def augment(picture: Image.Image, recipe: Recipe, chance: random.Random) -> Image.Image:
    if recipe.crop_scale < 1:
        picture = _crop(picture, recipe.crop_scale, chance)
    if recipe.flip and chance.random() < 0.5:
        picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if recipe.jitter:
        for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
            picture = enhancer(picture).enhance(1 + chance.uniform(-recipe.jitter, recipe.jitter))
    return picture


def _crop(picture: Image.Image, least_area: float, chance: random.Random) -> Image.Image:
    side = math.sqrt(chance.uniform(least_area, 1))
    width, height = (math.ceil(side * length) for length in picture.size)
    left, top = chance.randint(0, picture.width - width), chance.randint(0, picture.height - height)
    return picture.crop((left, top, left + width, top + height))
