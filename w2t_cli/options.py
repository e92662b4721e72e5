"""Lets a list option take several values after one flag, as a shell's `*.json` gives them."""

from typing import Any

from typer.core import TyperCommand


class ManyValues(TyperCommand):
    """Reads `--qa a b` as `--qa a --qa b`. Arguments go before such an option."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lists = {flag for option in self.params if option.multiple for flag in option.opts}
        spread: list[str] = []
        flag = None
        for argument in args:
            if argument.startswith("--"):
                flag = argument.partition("=")[0]
            elif flag in lists and spread[-1] != flag:
                spread.append(flag)
            spread.append(argument)
        return super().parse_args(ctx, spread)
