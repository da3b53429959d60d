"""Primitives lowered to IEEE-exact operations, so that every device gives the same bits."""
