"""What holds for every upload: it is private unless the user says otherwise, and it holds no local path."""

import re
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, get_token

CARD = "README.md"
# The part of a card that holds for one set of weights only.
FIGURES = re.compile(r"(?<=<!-- figures -->\n).*?(?=<!-- end of figures -->)", re.DOTALL)
NO_FIGURES = "These weights have not been evaluated. `w2t evaluate --update-card` writes their figures here.\n"
_ABSOLUTE_PATH = re.compile(r"""(?<![^\s"'`(=])(/[\w.-]+/|[A-Z]:\\)[^\s"'`)]+""")
_UPLOAD_OPTIONS = ("private", "token", "revision", "create_pr", "commit_message", "commit_description")


def open_repo(repo_id: str, *, public: bool, token: Any = None, repo_type: str = "model") -> str:
    """Create the repository or check the one that exists, and give its full id."""
    if not (token or get_token()):
        raise PermissionError("Pushing needs a Hub token that may write. Run `hf auth login`, or set HF_TOKEN.")
    api = HfApi(token=token)
    repo_id = api.create_repo(repo_id, private=not public, repo_type=repo_type, exist_ok=True).repo_id
    if not public and not api.repo_info(repo_id, repo_type=repo_type).private:
        raise PermissionError(
            f"{repo_id} is public, and these files derive from patients. Name a private or new repository, or publish "
            "them with --public (in training: --hub_private_repo false; in Python: private=False)."
        )
    return repo_id


def refuse_local_paths(files: Iterable[Path]) -> None:
    """Paths give away the names of users, machines and studies. A vocabulary is words, and is not searched."""
    for file in files:
        if file.suffix in (".md", ".json") and file.name != "tokenizer.json":
            for found in _ABSOLUTE_PATH.finditer(file.read_text(encoding="utf-8")):
                if Path(found[1]).is_dir():
                    raise ValueError(f"{file.name} holds the local path {found[0]}, so nothing went up. Remove it.")


class PrivateByDefault:
    """Goes before a class that has `push_to_hub`, whose own default is a public repository."""

    def push_to_hub(self, repo_id: str, *, private: bool | None = None, token: Any = None, **options: Any) -> Any:
        """Upload to a private repository. Only `private=False` makes a public one, or writes to one."""
        repo_id = open_repo(repo_id, public=private is False, token=token)
        return super().push_to_hub(repo_id, private=private is not False, token=token, **options)  # type: ignore[misc]

    def save_pretrained(self, save_directory: str | PathLike, *, push_to_hub: bool = False, **options: Any) -> Any:
        """The upload is a fresh copy. The inherited one takes whatever changed in the folder, and blanks its card."""
        if not push_to_hub:
            return self._save_locally(save_directory, **options)
        repo_id = options.pop("repo_id", None) or Path(save_directory).resolve().name
        upload = {name: options.pop(name) for name in _UPLOAD_OPTIONS if name in options}
        saved = self._save_locally(save_directory, **options)
        if options.get("is_main_process", True):
            self.push_to_hub(repo_id, **upload)
        return saved

    def _save_locally(self, save_directory: Any, **options: Any) -> Any:
        return super().save_pretrained(save_directory, **options)  # type: ignore[misc]

    def _upload_modified_files(self, working_dir: str, repo_id: str, **options: Any) -> Any:
        # A model's card goes with it for its terms, but not the figures: the weights may have changed since loading.
        source = getattr(getattr(self, "model", self), "name_or_path", None)
        if source and Path(source, CARD).is_file():
            card = FIGURES.sub(NO_FIGURES, Path(source, CARD).read_text(encoding="utf-8"))
            Path(working_dir, CARD).write_text(card, encoding="utf-8")
        refuse_local_paths(Path(working_dir).rglob("*"))
        return super()._upload_modified_files(working_dir, repo_id, **options)  # type: ignore[misc]
