import jax
import pytest

# Collection imports this file before any test can start JAX's backend, so the order of the tests does not matter.
jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(autouse=True)
def float64_and_quick_compiles():
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    with jax.enable_x64(True):
        yield
    jax.config.update("jax_disable_most_optimizations", before)
