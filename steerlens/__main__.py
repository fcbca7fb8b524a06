"""`python -m steerlens`."""

import sys

from steerlens.cli import main

sys.exit(main())
