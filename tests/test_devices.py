import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.slow
@pytest.mark.skipif(torch.accelerator.is_available(), reason="the tests run on the real device")
def test_the_accelerator_tests_pass_on_a_stand_in():
    options = ["-q", "-p", "tests.stand_in", "-p", "no:cacheprovider", "tests/test_accelerator.py"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-1000:]
    assert "skipped" not in done.stdout
