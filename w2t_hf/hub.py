"""Uploads a checkpoint or an adapter. Only what W2T writes goes up, whatever else the folder holds."""

import json
import shutil
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.constants import REPO_TYPES_URL_PREFIXES

from w2t_hf.checkpoint import ADAPTER_BASE, ADAPTER_CONFIG, Checkpoint
from w2t_hf.files import write_json, write_text
from w2t_hf.models.sharing import CARD, open_repo, refuse_local_paths

# Larger commits can outlast the Hub's time limit.
FILES_PER_COMMIT = 100
_ADAPTER_WEIGHTS = "adapter_model.safetensors"


class Repository:
    """A Hub repository that is ready to be written: it is private unless `public`, and holds nothing foreign.

    `mark` is a file that every upload of this kind has.
    """

    def __init__(
        self,
        repo_id: str,
        *,
        mark: str,
        public: bool = False,
        repo_type: str = "model",
        token: str | None = None,
        revision: str | None = None,
    ) -> None:
        self.api, self.mark, self.revision = HfApi(token=token), mark, revision
        self.id = open_repo(repo_id, public=public, token=token, repo_type=repo_type)
        self.where: dict[str, Any] = {"repo_id": self.id, "repo_type": repo_type}
        self.api.auth_check(**self.where, write=True)
        if revision:
            self.api.create_branch(**self.where, branch=revision, exist_ok=True)
        self.files = set(self.api.list_repo_files(**self.where, revision=revision))
        if mark not in self.files and (foreign := self.files - {".gitattributes", CARD}):
            raise FileExistsError(
                f"{self.id} holds {min(foreign)}, and w2t did not push it as this kind of upload. "
                "Name a new or empty repository."
            )

    def upload(self, files: Mapping[str, Path], *, replacing: tuple[str, ...] = ()) -> str:
        """Commit `files` in their order, after removing other files whose names start with one of `replacing`."""
        refuse_local_paths(files.values())
        old = sorted(self.files - set(files))
        stale = [CommitOperationDelete(name) for start in replacing for name in old if name.startswith(start)]
        operations: Iterator[Any] = iter([*stale, *(CommitOperationAdd(name, file) for name, file in files.items())])
        while batch := list(islice(operations, FILES_PER_COMMIT)):
            self.api.create_commit(
                **self.where, operations=batch, revision=self.revision, commit_message="Upload with w2t"
            )
        prefix = REPO_TYPES_URL_PREFIXES.get(self.where["repo_type"], "")
        visibility = "private" if self.api.repo_info(**self.where).private else "public"
        return f"{self.api.endpoint}/{prefix}{self.id} ({visibility})"


def model_repository(repo_id: str, *, is_adapter: bool, **options: Any) -> Repository:
    return Repository(repo_id, mark=ADAPTER_BASE if is_adapter else "configuration_slide.py", **options)


def push_checkpoint(
    checkpoint: Checkpoint, repo_id: str, *, base_model: str | None = None, card: str | None = None, **options: Any
) -> str:
    """Upload it, and say where it is. `card` stands in for its own; `options` are those of `Repository`."""
    if base_model and not checkpoint.is_adapter:
        raise ValueError("--base-model is for an adapter, and this is a whole checkpoint. Drop the option.")
    with TemporaryDirectory() as scratch:
        staged = Path(scratch)
        if checkpoint.is_adapter:
            _stage_adapter(checkpoint, staged, base_model)
        else:
            checkpoint.model.save_pretrained(staged)
        checkpoint.processor.save_pretrained(scratch)
        if card := card or checkpoint.card:
            write_text(staged / CARD, card)
        files = {file.relative_to(staged).as_posix(): file for file in sorted(staged.rglob("*")) if file.is_file()}
        return model_repository(repo_id, is_adapter=checkpoint.is_adapter, **options).upload(files)


def is_local(name: str) -> bool:
    return Path(name).is_absolute() or Path(name).expanduser().exists()


def _stage_adapter(adapter: Checkpoint, staged: Path, base_model: str | None) -> None:
    assert adapter.folder is not None
    config = json.loads((adapter.folder / ADAPTER_CONFIG).read_bytes())
    base = base_model or config["base_model_name_or_path"]
    if is_local(base):
        raise ValueError(
            f"The adapter's base model is the local folder {base}. Push that first and give its Hub id with "
            "--base-model, or push the whole checkpoint that `w2t merge` makes."
        )
    if Checkpoint.load(base, device="cpu").hash != json.loads((adapter.folder / ADAPTER_BASE).read_bytes())["hash"]:
        raise ValueError(f"{base} holds other weights than the adapter was trained on. Push its base model there.")
    write_json(staged / ADAPTER_CONFIG, config | {"base_model_name_or_path": base})
    for name in (ADAPTER_BASE, _ADAPTER_WEIGHTS):
        shutil.copyfile(adapter.folder / name, staged / name)
