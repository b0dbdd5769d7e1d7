"""What experiments are built from: data, the trainer, the equivalence harness, benchmarks."""
