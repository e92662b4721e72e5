"""The entry for `accelerate launch train.py --dataset wsi-vqa --output_dir DIR`. `--help` lists the options."""

from training.arguments import parse_arguments
from training.train import train
from w2t_cli.errors import plain_errors

if __name__ == "__main__":
    with plain_errors():
        train(parse_arguments())
