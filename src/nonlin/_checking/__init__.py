"""Measure an activation against mpmath, and gradients against differences. Nothing here is loaded until it is used."""
