"""The fast way into SVS and TIFF files of JPEG tiles: each tile is decoded once, straight to the size needed."""

import threading
from functools import lru_cache
from pathlib import Path

import numpy as np
import simplejpeg
import tifffile

CACHE_BYTES = 64 << 20
# Tells the decoder that the channels are RGB. In an SVS file, only the TIFF tags say so.
_ADOBE_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"


class JpegTiles:
    """One level of a pyramid."""

    def __init__(self, page: tifffile.TiffPage, lock: threading.Lock) -> None:
        self._page, self._lock = page, lock
        colour = _ADOBE_RGB if page.photometric == tifffile.PHOTOMETRIC.RGB else b""
        self._head = b"\xff\xd8" + colour + (page.jpegtables or b"")[2:-2]
        self._columns = -(-page.imagewidth // page.tilewidth)
        self._tile = lru_cache(CACHE_BYTES // (3 * page.tilewidth * page.tilelength))(self._decode)

    def read(self, x: int, y: int, width: int, height: int, size: tuple[int, int]) -> np.ndarray:
        """A box in this level's pixels. JPEG can shrink it by 2, 4 or 8 at no cost, where that leads to `size`."""
        page = self._page
        aligned = (x, y, page.tilewidth, page.tilelength)
        shrink = next(
            (
                k
                for k in (8, 4, 2)
                if not (width % (k * size[0]) or height % (k * size[1]) or any(n % k for n in aligned))
            ),
            1,
        )
        x, y, width, height, across, down = (n // shrink for n in (x, y, width, height, *aligned[2:]))
        right, bottom = min(x + width, page.imagewidth // shrink), min(y + height, page.imagelength // shrink)
        pixels = np.full((height, width, 3), 255, np.uint8)
        if right <= max(x, 0) or bottom <= max(y, 0):
            return pixels
        for top in range(max(y, 0) // down * down, bottom, down):
            y0, y1 = max(y, top), min(bottom, top + down)
            for left in range(max(x, 0) // across * across, right, across):
                x0, x1 = max(x, left), min(right, left + across)
                tile = self._tile(top // down * self._columns + left // across, shrink)
                if tile is not None:
                    pixels[y0 - y : y1 - y, x0 - x : x1 - x] = tile[y0 - top : y1 - top, x0 - left : x1 - left]
        return pixels

    def raw(self, index: int) -> bytes:
        file = self._page.parent.filehandle
        with self._lock:
            file.seek(self._page.dataoffsets[index])
            return file.read(self._page.databytecounts[index])

    def forget(self) -> None:
        self._tile.cache_clear()
        # Megabytes on a large slide, which tifffile's cycles would hold until a rare full garbage collection.
        self._page.dataoffsets = self._page.databytecounts = ()
        self._page.tags = tifffile.TiffTags()

    def _decode(self, index: int, shrink: int) -> np.ndarray | None:
        if not self._page.databytecounts[index]:
            return None  # Never scanned.
        height, width = self._page.tilelength // shrink, self._page.tilewidth // shrink
        return simplejpeg.decode_jpeg(self._head + self.raw(index)[2:], min_height=height, min_width=width, strict=True)


class JpegPyramid:
    """The levels of a TIFF file that hold plain JPEG tiles, by their size."""

    def __init__(self, path: Path) -> None:
        self._file, lock = tifffile.TiffFile(path), threading.Lock()
        self.levels: dict[tuple[int, int], JpegTiles] = {}
        for page in (page.aspage() for page in self._file.pages):
            kind = (page.compression, page.samplesperpixel, page.bitspersample, page.planarconfig, page.imagedepth)
            if not page.is_tiled or kind != (tifffile.COMPRESSION.JPEG, 3, 8, tifffile.PLANARCONFIG.CONTIG, 1):
                continue
            tiles = JpegTiles(page, lock)
            # A JFIF marker would overrule the TIFF tag for this decoder, but not for OpenSlide.
            marked = b"JFIF" in (page.jpegtables or b"") + tiles.raw(int(np.argmax(page.databytecounts)))[:32]
            if not (marked and page.photometric == tifffile.PHOTOMETRIC.RGB):
                self.levels.setdefault((page.imagewidth, page.imagelength), tiles)

    def close(self) -> None:
        while self.levels:
            self.levels.popitem()[1].forget()
        self._file.close()
