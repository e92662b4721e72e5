"""`--push_to_hub`: the finished checkpoint goes up, and never the Trainer's steps."""

import sys
from pathlib import Path
from typing import Any

from training.arguments import W2TArguments
from w2t_hf.checkpoint import Checkpoint
from w2t_hf.hub import is_local, model_repository, push_checkpoint


def check_push(args: W2TArguments) -> None:
    """Fail now, and not after hours of training."""
    if args.adapt_from and is_local(args.adapt_from):
        raise ValueError(
            "An adapter on the Hub needs its base model there. `w2t push` that first, and give --adapt_from its Hub id."
        )
    model_repository(is_adapter=bool(args.adapt_from), **_destination(args))


def push_trained(args: W2TArguments) -> None:
    where = push_checkpoint(Checkpoint.load(args.output_dir, device="cpu"), **_destination(args))
    print(f"Pushed to {where}", file=sys.stderr)


def _destination(args: W2TArguments) -> dict[str, Any]:
    return {
        "repo_id": args.hub_model_id or Path(args.output_dir).resolve().name,
        "public": args.hub_private_repo is False,
        "token": args.hub_token,
        "revision": args.hub_revision,
    }
