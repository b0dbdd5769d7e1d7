"""The techniques, each as a function on one device's arrays: ZeRO, tensor parallelism, Ulysses and FPDT."""
