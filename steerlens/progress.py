"""The progress bar for long work."""

from typing import Any

from tqdm import tqdm


class QuietBar(tqdm):
    """A bar that appears after two seconds and leaves no trace. `TQDM_DISABLE=1` turns it off.

    It is text in a notebook too, where a widget would be saved as an error.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        options.update(delay=2, mininterval=1, leave=False)
        super().__init__(*args, **options)

    def refresh(self, *args: Any, **options: Any) -> None:
        # The Hub client relabels its bars, which would draw them even for files that are cached.
        if self.format_dict["elapsed"] >= 2:
            super().refresh(*args, **options)


def progress(total: int, description: str) -> QuietBar:
    return QuietBar(
        total=total + 1e-6,  # Generation reports fractions of a text, whose sum may round up.
        desc=description,
        position=0,  # The Hub client leaves its bars open, which would push this one down.
        bar_format=f"{{l_bar}}{{bar}}| {{n:.0f}}/{total} [{{elapsed}}<{{remaining}}]",
    )
