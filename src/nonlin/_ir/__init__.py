"""Expressions: the nodes, their exact simplification, traversal and derivatives."""
