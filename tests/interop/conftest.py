from tests.jax.conftest import float64_and_quick_compiles  # noqa: F401
