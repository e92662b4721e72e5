"""Where the tissue is: a threshold on HSV saturation, guarded against tinted glass, pale fat, borders and pen."""

import cv2
import numpy as np

# CLAM's, out of 255. It is fixed: Otsu's would split an image that is all tissue, or all glass, in two.
SATURATION = 8
FAT_CELL_MICRONS = 120
SPECK_MICRONS = 100


def tissue_mask(pixels: np.ndarray, mpp: float) -> np.ndarray:
    """True where the RGB overview `pixels`, at `mpp` microns per pixel, shows tissue."""
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    texture = cv2.blur(cv2.absdiff(grey, cv2.medianBlur(grey, 3)).astype(np.float32), (5, 5))
    pixels = _whiten_glass(pixels, (grey > 180) & (grey < 254) & (texture < 0.5))
    _, saturation, value = cv2.split(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV))
    red, green, blue = cv2.split(pixels.astype(np.int16))
    # In dark grey, noise alone passes for saturation.
    stained = (saturation > SATURATION) & (value - np.minimum(np.minimum(red, green), blue) > SATURATION)
    # Fat is glass but for thin, faintly pink cell walls.
    walls = (np.minimum(red, blue) - green >= 2) & (cv2.morphologyEx(grey, cv2.MORPH_BLACKHAT, _disc(5)) >= 4)
    excluded = _pen_or_black(pixels, stained, texture)
    mask = _morph((stained | walls) & ~excluded, cv2.MORPH_CLOSE, FAT_CELL_MICRONS / mpp) & ~excluded
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    return mask & (stats[:, cv2.CC_STAT_AREA] >= (SPECK_MICRONS / mpp) ** 2)[labels]


def _whiten_glass(pixels: np.ndarray, glass: np.ndarray) -> np.ndarray:
    if glass.mean() < 0.02:
        return pixels
    colour = np.median(pixels[::2, ::2][glass[::2, ::2]], axis=0) if glass[::2, ::2].any() else np.ones(3)
    return cv2.transform(pixels, np.diag(colour.max() / colour)) if colour.min() > 0.88 * colour.max() else pixels


def _pen_or_black(pixels: np.ndarray, stained: np.ndarray, texture: np.ndarray) -> np.ndarray:
    red, green, blue = cv2.split(cv2.blur(pixels, (3, 3)).astype(np.int16))
    # Haematoxylin and eosin both absorb green most. Green and blue inks absorb red.
    cool = green - red > np.minimum(12, red // 10)
    if cool.sum() > stained.sum() / 3 and np.median(texture[cool]) > 2:
        cool[:] = False  # So much blue, with the grain of tissue, is another stain.
    # Overstained nuclei are as dark as black ink, but purple.
    black = (np.maximum(np.maximum(red, green), blue) < 85) & (blue - green < 30)
    # Blood is as red as red ink, but not as smooth.
    warm = (red - green > 70) & (blue - green < 0.4 * (red - green)) & (texture < 2)
    # Single nuclei can be as dark or as blue. A stroke is wider, and fades at its edges.
    return _morph(_morph(cool | warm | black, cv2.MORPH_OPEN, 3), cv2.MORPH_DILATE, 7)


def _morph(mask: np.ndarray, operation: int, diameter: float) -> np.ndarray:
    return cv2.morphologyEx(mask.view(np.uint8), operation, _disc(diameter)).view(bool)


def _disc(diameter: float) -> np.ndarray:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (int(diameter) | 1,) * 2)
