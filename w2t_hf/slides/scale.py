"""A slide's microns per pixel: from the file or the user, and never a guess."""

import math
from collections.abc import Mapping
from pathlib import Path

from w2t_hf.bags import slide_id

PLAUSIBLE_MPP = (0.05, 50.0)
_FIX = "Give its true microns per pixel with --slide-mpp (about 0.25 at 40x, 0.5 at 20x)."
# These makers call 10 / mpp the objective power. Others name the lens, which a camera adapter can double.
_NOMINAL_POWER = ("aperio", "hamamatsu", "ventana")


def stated_mpp(properties: Mapping[str, str], name: str) -> float:
    """The scale in OpenSlide's `properties`: microns per pixel, else 10 / objective power."""
    across, down, power = (
        float(properties.get(f"openslide.{key}", 0)) for key in ("mpp-x", "mpp-y", "objective-power")
    )
    mpp = across or down or (power and 10 / power)
    if not mpp:
        raise ValueError(f"{name} states neither its microns per pixel nor an objective power. {_FIX}")
    if not PLAUSIBLE_MPP[0] <= mpp <= PLAUSIBLE_MPP[1]:
        raise ValueError(f"{name} claims {mpp:g} microns per pixel, which no slide scanner gives. {_FIX}")
    if across and down and not math.isclose(across, down, rel_tol=0.05):
        raise ValueError(f"{name} claims {across:g} microns per pixel across but {down:g} down. {_FIX}")
    if power and properties.get("openslide.vendor") in _NOMINAL_POWER and not 7 <= mpp * power <= 14:
        raise ValueError(f"{name} claims {mpp:g} microns per pixel, which its {power:g}x objective contradicts. {_FIX}")
    return mpp


def parse_mpp(value: str | float, where: str = "--slide-mpp") -> float:
    try:
        mpp = float(str(value).replace(",", "."))
    except ValueError:
        mpp = math.nan
    if not PLAUSIBLE_MPP[0] <= mpp <= PLAUSIBLE_MPP[1]:
        raise ValueError(f"{where} is {value!r}, not a scale in microns per pixel (about 0.25 at 40x, 0.5 at 20x).")
    return mpp


def given_scales(slide_mpp: str | Path | float | None, slides: Mapping[str, Path]) -> dict[str, float]:
    """Each slide's scale as the user gives it: one number for all, or a table with the columns slide and mpp."""
    if slide_mpp is None:
        return {}
    if isinstance(slide_mpp, int | float) or not Path(slide_mpp).suffix[1:].isalpha():
        return dict.fromkeys(slides, parse_mpp(str(slide_mpp)))
    from w2t_hf.patients import SLIDE_COLUMNS
    from w2t_hf.tables import find_column, read_table

    table = read_table(Path(slide_mpp))
    columns = [find_column(table, *SLIDE_COLUMNS), find_column(table, "mpp", "slide_mpp")]
    if None in columns:
        raise ValueError(f"{slide_mpp} needs the columns slide and mpp. Its columns are: {', '.join(table)}.")
    listed: dict[str, float] = {}
    for line, name, value in table[columns].itertuples():
        if value:
            mpp = parse_mpp(value, f"The mpp on line {line} of {slide_mpp}")
            if listed.setdefault(name.replace("\\", "/").rpartition("/")[2].casefold(), mpp) != mpp:
                raise ValueError(f"{slide_mpp} gives {name} a second scale on line {line}. Keep one.")
    return {
        name: listed[key]
        for name, path in slides.items()
        for key in map(str.casefold, (slide_id(path), path.name, name))
        if key in listed
    }
