"""`python -m nonlin`."""

import sys

from nonlin._cli import main

sys.exit(main())
