"""The `steerlens` command: argument parsing and printing only."""

import os
import sys
import warnings
from collections.abc import Sequence

from steerlens.cli.arguments import parser
from steerlens.cli.outputs import check_outputs, complain
from steerlens.errors import SteerlensError


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    args = parser().parse_args(argv)
    try:
        check_outputs(args)
        from steerlens.cli import commands, inputs  # --help must not wait for torch.

        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_args, **_kwargs: complain("warning", message)
            with inputs.cluster(vars(args).get("scheduler")) as args.client:
                getattr(commands, args.command)(args)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except SteerlensError as error:
        complain("error", error)
        return 1
    except KeyboardInterrupt:
        resumes = getattr(args, "out", None)
        message = "Interrupted. The same command resumes." if resumes else "Interrupted."
        print(message, file=sys.stderr)
        return 130
    return 0
