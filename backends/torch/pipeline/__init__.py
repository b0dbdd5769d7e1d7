"""Pipeline parallelism for any model whose blocks form a chain."""
