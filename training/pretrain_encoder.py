"""DINO pre-training of a patch encoder on a cohort's own tissue, saved as a timm folder that `--encoder` accepts."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import timm
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from PIL import Image
from timm.optim import param_groups_weight_decay
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset
from tqdm.auto import tqdm

from w2t_hf.bags.encoder_table import IMAGENET_MEAN, IMAGENET_STD
from w2t_hf.files import atomic_file, atomic_folder, claim_folder, write_json
from w2t_hf.processes import wait_for_everyone
from w2t_hf.slides import Slide, find_slides
from w2t_hf.slides.inputs import Paths
from w2t_hf.slides.scale import given_scales
from w2t_hf.slides.tiling import tile_slide

try:
    from lightly.loss import DINOLoss
    from lightly.models.modules import DINOProjectionHead
    from lightly.models.utils import update_momentum
    from lightly.transforms import DINOTransform
    from lightly.utils.scheduler import cosine_schedule
except ImportError as error:
    raise ImportError('Pre-training needs an extra. In the W2T folder, run: pip install ".[pretrain]"') from error

KIND = "patch encoder"
STATE_FILE = "state.pt"
SAVE_STEPS = 500
# Opening a slide costs more than reading a patch, so each visit takes a few.
VISIT = 4


@dataclass(frozen=True, kw_only=True)
class PretrainSettings:
    """The options of `w2t pretrain-encoder`, which explains them and holds their defaults."""

    architecture: str
    image_size: int
    mpp: float
    patch_size: int
    steps: int
    batch_size: int
    learning_rate: float
    local_views: int
    prototypes: int
    seed: int


class _Views(Dataset):
    """Item i is DINO's crops of a few patches from one slide. Which patches depends on i alone, so a run can resume."""

    def __init__(self, slides: Mapping[str, Path], scales: Mapping[str, float], settings: PretrainSettings) -> None:
        self.settings, self.slides = settings, []
        for name, path in slides.items():
            with Slide(path, mpp=scales.get(name)) as slide:
                tiling = tile_slide(slide, mpp=settings.mpp, patch_size=settings.patch_size)
                if not len(tiling.coords):
                    raise ValueError(f"{path} shows no tissue. Leave it out.")
                self.slides.append((path, tiling.coords, tiling.extent))
        local_size = max(16, round(settings.image_size * 3 / 7 / 16) * 16)
        self.crops = DINOTransform(
            settings.image_size, local_crop_size=local_size, n_local_views=settings.local_views, vf_prob=0.5
        )

    def __getitem__(self, index: int) -> list[torch.Tensor]:
        random, size = np.random.default_rng((self.settings.seed, index)), (self.settings.patch_size,) * 2
        path, coords, extent = self.slides[random.integers(len(self.slides))]
        with Slide(path) as slide:
            corners = random.choice(coords, VISIT).tolist()
            patches = [Image.fromarray(slide.read_region(x, y, extent, extent, size=size)) for x, y in corners]
        return [torch.stack(view) for view in zip(*map(self.crops, patches), strict=True)]


class _Dino(nn.Module):
    def __init__(self, settings: PretrainSettings) -> None:
        super().__init__()
        self.arguments: dict[str, Any] = {
            "img_size": settings.image_size,
            "dynamic_img_size": True,
            "dynamic_img_pad": True,
        }
        self.backbone: Any = timm.create_model(settings.architecture, num_classes=0, **self.arguments)
        width = cast(int, self.backbone.num_features)
        # Without batch norm, a short run collapses to one output for every patch.
        self.head = DINOProjectionHead(
            width, min(2048, 6 * width), min(256, width), settings.prototypes, batch_norm=True
        )

    def forward(self, views: list[torch.Tensor]) -> list[torch.Tensor]:
        features = [self.backbone(torch.cat(same_size)) for same_size in (views[:2], views[2:]) if same_size]
        return list(self.head(torch.cat(features)).chunk(len(views)))


def pretrain_encoder(
    paths: Paths, out: str | Path, settings: PretrainSettings, *, slide_mpp: str | float | None = None, workers: int = 0
) -> list[float]:
    """Train from random weights, or go on with the run that stopped in `out`. Gives the loss at each step."""
    slides = find_slides(paths)
    _check(settings, slides, Path(out))
    accelerator = Accelerator(cpu=not torch.accelerator.is_available())
    views = _Views(slides, given_scales(slide_mpp, slides), settings)
    set_seed(settings.seed)
    student, criterion = _Dino(settings), DINOLoss(settings.prototypes)
    teacher = _Dino(settings).requires_grad_(False)
    teacher.load_state_dict(student.state_dict())
    optimizer = torch.optim.AdamW(param_groups_weight_decay(student, 0.04), fused=True)
    parts = nn.ModuleDict({"student": student, "teacher": teacher, "criterion": criterion}).to(accelerator.device)
    run = {**asdict(settings), "slides": list(slides)}
    state_file, losses = Path(out, STATE_FILE), []
    if state_file.exists():
        state = torch.load(state_file, map_location="cpu", weights_only=True)
        if state["run"] != run:
            raise ValueError(f"{out} holds a run with other settings or slides. Name another folder with --out.")
        parts.load_state_dict(state["parts"])
        optimizer.load_state_dict(state["optimizer"])
        losses = state["losses"]
    if accelerator.is_main_process:
        claim_folder(out, KIND)
    visits = settings.batch_size // VISIT
    first, last = (step * visits * accelerator.num_processes for step in (len(losses), settings.steps))
    loader = DataLoader(Subset(views, range(first, last)), visits, num_workers=workers)
    model, optimizer, loader = accelerator.prepare(student, optimizer, loader)
    set_seed(settings.seed + len(losses), device_specific=True)
    # DINO's 0.996 would leave the teacher of a short run where it began.
    momentum = min(0.996, max(0.5, 1 - 6 / settings.steps))
    bar = tqdm(loader, initial=len(losses), total=settings.steps, disable=None if accelerator.is_main_process else True)
    for batch in bar:
        step, crops = len(losses), [view.flatten(0, 1) for view in batch]
        warmup = min(1, 10 * (step + 1) / settings.steps)
        for group in optimizer.param_groups:
            group["lr"] = warmup * float(cosine_schedule(step, settings.steps, settings.learning_rate, 1e-6))
        with accelerator.autocast():
            targets = [target.float() for target in teacher(crops[:2])]
        loss = criterion(targets, model(crops))
        if not loss.isfinite():
            raise ValueError(f"The loss became {loss.item()} at step {step}. Lower --learning-rate.")
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 3.0)
        optimizer.step()
        optimizer.zero_grad()
        update_momentum(student, teacher, float(cosine_schedule(step, settings.steps, momentum, 1.0)))
        losses.append(loss.item())
        bar.set_postfix(loss=losses[-1], refresh=False)
        if len(losses) % SAVE_STEPS == 0 and accelerator.is_main_process:
            with atomic_file(state_file) as partial:
                state = {"run": run, "parts": parts.state_dict(), "optimizer": optimizer.state_dict(), "losses": losses}
                torch.save(state, partial)
    if accelerator.is_main_process:
        _save(teacher, settings, out, losses)
    wait_for_everyone()
    return losses


def _check(settings: PretrainSettings, slides: Mapping[str, Path], out: Path) -> None:
    if not slides:
        raise FileNotFoundError("No slide was found. Name slide files, or their folder.")
    if (out / "config.json").exists():
        raise FileExistsError(f"{out} holds a finished model, which bags may depend on. Name another folder.")
    if not timm.models.is_model_in_modules(settings.architecture, ["vision_transformer"]):
        raise ValueError(f"{settings.architecture} is not one of timm's plain ViTs, such as vit_small_patch16_224.")
    if min(settings.steps, settings.batch_size, settings.mpp, settings.patch_size) <= 0 or settings.batch_size % VISIT:
        raise ValueError(f"Steps and sizes must be above zero, and --batch-size a multiple of {VISIT}.")


def _save(teacher: _Dino, settings: PretrainSettings, out: str | Path, losses: list[float]) -> None:
    teacher.backbone.pretrained_cfg = {
        "architecture": settings.architecture.partition(".")[0],
        "input_size": (3, settings.image_size, settings.image_size),
        "interpolation": "bicubic",
        "mean": IMAGENET_MEAN,
        "std": IMAGENET_STD,
        "num_classes": 0,
    }
    with atomic_folder(out, KIND) as folder:
        timm.models.save_for_hf(teacher.backbone, str(folder), model_args=teacher.arguments, safe_serialization=True)
        write_json(folder / "pretraining.json", {**asdict(settings), "losses": losses})
    Path(out, STATE_FILE).unlink(missing_ok=True)
