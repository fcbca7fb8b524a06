"""Terminal output. No text that is printed here can move the cursor or count as markup."""

import re
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

_ARGUMENT = re.compile(
    r"\b(layer|site|row|filename|revision|drop_block_0|max_new_tokens|top_p|top_k|batch_size"
    r"|repetition_penalty|kind(?=='[cn])|first_layer)(=True|=|(?= must))"
)


def inert(text: object) -> str:
    """Spell out control characters, newlines included."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def say(*lines: object, end: str = "\n") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines or [""]:
        print(
            inert(line).encode(encoding, "backslashreplace").decode(encoding),
            end=end,
            flush=not end,
        )


def complain(kind: str, message: object) -> None:
    """Print an error or warning, with Python's argument names turned into flags."""
    text = _ARGUMENT.sub(_as_flag, str(message))
    print(f"{kind}: " + "\n".join(map(inert, text.split("\n"))), file=sys.stderr)


def _as_flag(found: re.Match[str]) -> str:
    flag = "--" + found[1].replace("_", "-")
    return f"{flag} " if found[2] == "=" else flag


def table(rows: "pd.DataFrame") -> None:
    """Print a table, with each estimate and its interval in one column."""
    shown = rows.dropna(axis="columns", how="all").astype(object).where(rows.notna(), "-")
    if "repetitive" in rows:
        shown = shown.drop(columns="repetitive")
        if rows["repetitive"].any():
            shown[""] = rows["repetitive"].map({True: "REPETITIVE", False: ""})
    for name in rows.columns:
        if {f"{name}_low", f"{name}_high"} <= set(shown.columns):
            parts = rows[[name, f"{name}_low", f"{name}_high"]].to_numpy()
            shown[name] = [_interval(*row) for row in parts]
            shown = shown.drop(columns=[f"{name}_low", f"{name}_high"])
    cells = shown.map(lambda cell: f"{cell:.3g}" if isinstance(cell, float) else inert(cell))
    say(*cells.to_string(index=False).split("\n"))


def _interval(estimate: float, low: float, high: float) -> str:
    style = "z.3f" if 0 < high - low < 0.05 else "z.2f"
    return "-" if estimate != estimate else f"{estimate:{style}} [{low:{style}}, {high:{style}}]"


def samples(rows: "pd.DataFrame") -> None:
    """Print each prompt with its negative, unsteered and positive continuations."""
    for row in rows.to_dict("records"):
        say("", f"{row.pop('prompt')} ...")
        say(*(f"  {side:>9}: {text.strip()}" for side, text in row.items()))
