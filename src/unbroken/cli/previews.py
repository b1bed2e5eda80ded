"""Prints what `unbroken prepare` found."""

from rich.console import Console
from rich.text import Text

from unbroken.tracking.console import printable
from unbroken.training.preview import Preview

_LONGEST_STRETCH = 400


def print_preview(preview: Preview) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(preview.summary, style="bold")
    console.print(f"Prepared in {printable(preview.folder)}")
    for number, stretches in enumerate(preview.examples, 1):
        console.print(f"\nExample {number}, with its targets in «»:", style="dim")
        text = Text()
        for stretch, is_target in stretches:
            shown = printable(_shortened(stretch))
            text.append(f"«{shown}»" if is_target else shown, style="green" if is_target else None)
        console.print(text)
    console.print()


def _shortened(text: str) -> str:
    half = _LONGEST_STRETCH // 2
    return text if len(text) <= _LONGEST_STRETCH else f"{text[:half]} … {text[-half:]}"
