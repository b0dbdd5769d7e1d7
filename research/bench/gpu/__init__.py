"""`make gpu`: the GPU tests and then the benchmark, in short parts that a later call can go on from."""
