"""The progress bar for long work."""

from tqdm.auto import tqdm


def progress(total: int, description: str) -> tqdm:
    """A bar that appears after two seconds and leaves no trace. `TQDM_DISABLE=1` turns it off."""
    return tqdm(
        total=total + 1e-6,  # Generation reports fractions of a text, whose sum may round up.
        desc=description,
        bar_format=f"{{l_bar}}{{bar}}| {{n:.0f}}/{total} [{{elapsed}}<{{remaining}}]",
        delay=2,
        mininterval=1,
        leave=False,
    )
