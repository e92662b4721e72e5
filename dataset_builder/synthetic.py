"""A drawn cohort for the demo and for tests. It looks like H&E, holds planted findings, and is synthetic throughout."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tifffile

from dataset_builder.wording import wordings
from w2t_hf.files import atomic_file, atomic_folder, write_json
from w2t_hf.tables import write_table

DEMO_ENCODER = "timm/resnet18.a1_in1k"
DEMO_MPP, DEMO_PATCH_SIZE, DEMO_PATIENTS = 0.5, 256, 72
DEMO_SLIDE_SIZE = (768, 768)
FINDINGS = {"growth_pattern": ("glandular", "solid"), "haemorrhage": ("present", "absent")}
DESCRIPTION = "Synthetic slide drawn by W2T. It shows no real tissue and no patient."

_CELL, _FOCI = DEMO_PATCH_SIZE, 2
_GLASS, _STROMA, _FIBRE = (243, 242, 244), (234, 176, 204), (214, 132, 176)
_CYTOPLASM, _NUCLEUS, _BLOOD = (176, 124, 186), (78, 44, 124), (206, 44, 58)

Box = tuple[int, int, int, int]


@dataclass(frozen=True)
class SyntheticCohort:
    slides: Path
    qa: Path
    manifest: Path


def draw_cohort(out: str | Path, *, patients: int = DEMO_PATIENTS, seed: int = 0) -> SyntheticCohort:
    """One slide and six pairs for each patient. Each split holds every mix of findings as evenly as it can."""
    if patients < 12:
        raise ValueError(f"{patients} patients cannot fill three splits with every mix of findings. Draw 12 or more.")
    random = np.random.default_rng(seed)
    mixes = [dict(zip(FINDINGS, labels, strict=True)) for labels in product(*FINDINGS.values())]
    validation, test = (len(mixes) * max(1, round(patients * share / len(mixes))) for share in (0.16, 0.27))
    splits = ["validation"] * validation + ["test"] * test + ["train"] * (patients - validation - test)
    pairs, manifest = [], []
    with atomic_folder(out, "synthetic cohort") as folder:
        # Shuffled, so that a name gives away neither findings nor split.
        for number, index in enumerate(random.permutation(patients), 1):
            name, findings = f"synthetic-{number:03d}", mixes[index % len(mixes)]
            draw_slide(folder / "slides" / f"{name}.tif", findings, seed=int(random.integers(2**32)))
            manifest.append({"slide": name, "patient": name, "split": splits[index]})
            shared = {"Id": name, "Origin": "synthetic", "Split": splits[index]}
            pairs += [shared | pair for task, label in findings.items() for pair in _pairs(task, label, random)]
        write_json(folder / "synthetic-qa.json", pairs)
        write_table(folder / "synthetic-manifest.csv", manifest)
    return SyntheticCohort(*(Path(out, name) for name in ("slides", "synthetic-qa.json", "synthetic-manifest.csv")))


def _pairs(task: str, label: str, random: np.random.Generator) -> list[dict[str, Any]]:
    subject = {"growth_pattern": "growth pattern", "haemorrhage": "haemorrhage status"}[task]
    opened, *closed = random.choice(wordings(subject), 3, replace=False).tolist()
    return [
        {"Question": opened, "Answer": label, "Task": task, "Subject": subject},
        *(
            {"Question": text, "Choice": random.permutation(FINDINGS[task]).tolist(), "Answer": label}
            for text in closed
        ),
    ]


def draw_slide(
    path: str | Path, findings: Mapping[str, str], *, size: tuple[int, int] = DEMO_SLIDE_SIZE, seed: int = 0
) -> dict[str, list[Box]]:
    """Write a pyramidal TIFF of `size` (width, height), and give each finding's level-0 (x, y, width, height) boxes.

    `findings` maps names in FINDINGS to labels. Each box is one patch of the demo's grid; an absent finding has none.
    """
    if unknown := {task: label for task, label in findings.items() if label not in FINDINGS.get(task, ())}:
        raise ValueError(f"{unknown} cannot be drawn. The findings are {FINDINGS}.")
    random = np.random.default_rng(seed)
    width, height = size
    cells = [(x, y) for x in range(0, width - _CELL + 1, _CELL) for y in range(0, height - _CELL + 1, _CELL)]
    if len(cells) < _FOCI * len(FINDINGS):
        raise ValueError(f"A slide of {size} has no room for the findings. Draw one of 512 by 512 pixels or more.")
    pixels = _stroma(width, height, random)
    places = iter(random.permutation(cells).tolist())
    boxes: dict[str, list[Box]] = {task: [] for task in findings}
    for task, label in findings.items():
        for _ in range(_FOCI if label in _PAINTERS else 0):
            x, y = next(places)
            _PAINTERS[label](pixels[y : y + _CELL, x : x + _CELL], random)
            boxes[task].append((x, y, _CELL, _CELL))
    pixels = cv2.transform(cv2.GaussianBlur(pixels, (3, 3), 0), np.diag(random.uniform(0.98, 1.02, 3)))
    write_pyramid(path, cv2.subtract(pixels, random.integers(0, 8, pixels.shape, np.uint8)), mpp=DEMO_MPP)
    return boxes


def write_pyramid(path: str | Path, pixels: np.ndarray, *, mpp: float) -> None:
    """A TIFF of JPEG tiles, labelled synthetic, with each level a quarter of the last."""
    with atomic_file(path) as partial, tifffile.TiffWriter(partial) as file:
        for level in range(max(2, int(np.log2(max(pixels.shape) / 256) / 2) + 1)):
            file.write(
                cv2.resize(pixels, None, fx=4**-level, fy=4**-level, interpolation=cv2.INTER_AREA),
                tile=(256, 256),
                compression="jpeg",
                subfiletype=int(level > 0),
                resolution=(1e4 / mpp / 4**level,) * 2,
                resolutionunit="CENTIMETER",
                description=DESCRIPTION,
                metadata=None,
            )


def _stroma(width: int, height: int, random: np.random.Generator) -> np.ndarray:
    pixels = np.full((height, width, 3), _GLASS, np.uint8)
    tissue = np.full_like(pixels, _STROMA)
    grain = random.uniform(0, 180)
    for colour, area, axes in ((_FIBRE, 500, (34, 1)), (_GLASS, 3000, (22, 1)), (_NUCLEUS, 3500, (8, 2))):
        for centre in random.uniform(0, (width, height), (width * height // area, 2)):
            _blot(tissue, centre, axes, colour, grain + 40 * np.sin(centre.sum() / 170) + random.normal(0, 8))
    # A rounded, wavy outline, with glass around it.
    angles = np.linspace(0, 2 * np.pi, 180)
    radius = (np.cos(angles) ** 6 + np.sin(angles) ** 6) ** (-1 / 6)
    radius *= 0.95 + 0.02 * np.sin(7 * angles + random.uniform(0, 7))
    outline = (1 + radius[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)) * (width / 2, height / 2)
    inside = cv2.fillPoly(np.zeros((height, width), np.uint8), [outline.astype(np.int32)], 1)
    return cv2.copyTo(tissue, inside, pixels)


def _glands(cell: np.ndarray, random: np.random.Generator) -> None:
    for centre in np.array(list(product((68, 188), repeat=2))) + random.uniform(-8, 8, (4, 2)):
        radius = random.uniform(44, 56)
        _blot(cell, centre, (radius, radius), _CYTOPLASM)
        _blot(cell, centre, (radius - 22, radius - 25), _GLASS, random.uniform(0, 180))
        for angle in np.linspace(0, 2 * np.pi, 22, endpoint=False) + random.normal(0, 0.04, 22):
            direction = np.array([np.cos(angle), np.sin(angle)])
            _blot(cell, centre + (radius - 9) * direction, (7, 4), _NUCLEUS, np.degrees(angle))


def _sheet(cell: np.ndarray, random: np.random.Generator) -> None:
    _blot(cell, np.full(2, _CELL / 2), (124, 124), _CYTOPLASM)
    for centre in _scatter(330, random):
        _blot(cell, centre, random.uniform(5, 8, 2), _NUCLEUS, random.uniform(0, 180))


def _blood(cell: np.ndarray, random: np.random.Generator) -> None:
    for centre in _scatter(650, random):
        _blot(cell, centre, (7, 7), _BLOOD)
        _blot(cell, centre, (3, 3), (232, 108, 112))


def _scatter(count: int, random: np.random.Generator) -> np.ndarray:
    points = 114 * np.sqrt(random.random(count)) * np.exp(2j * np.pi * random.random(count))
    return _CELL / 2 + np.stack([points.real, points.imag], axis=1)


def _blot(pixels: np.ndarray, centre: np.ndarray, axes: Any, colour: tuple[int, ...], angle: float = 0) -> None:
    cv2.ellipse(pixels, (int(centre[0]), int(centre[1])), (int(axes[0]), int(axes[1])), angle, 0, 360, colour, -1)


_PAINTERS = {"glandular": _glands, "solid": _sheet, "present": _blood}
