"""The name under which graphs that were pickled by release 0.1.0 look for their operations."""

from nonlin.graph._node import Operation as Operation
