"""Prints examples with their targets marked. Whatever they hold is printed as text."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


def plain_console() -> "Console":
    from rich.console import Console

    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_parts(console: "Console", parts: list[list[tuple[str, bool]]]) -> None:
    from rich.text import Text

    from unbroken.tracking.console import printable, shortened

    for stretches in parts:
        text = Text()
        for stretch, is_target in stretches:
            shown = printable(shortened(stretch))
            if is_target:
                text.append(f"«{shown}»", style="green")
            else:
                text.append(shown)
        console.print(text)
