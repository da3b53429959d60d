"""JAX's switch for 64-bit types, which older versions keep in `jax.experimental`."""

import jax
import jax.experimental

enable_x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64
