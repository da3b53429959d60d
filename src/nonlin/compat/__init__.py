"""Other systems' operators, with their own signatures, defaults and slopes at kinks, on arrays and graph nodes."""

from nonlin.compat import hetu, paddle, tensorflow

__all__ = ["hetu", "paddle", "tensorflow"]
