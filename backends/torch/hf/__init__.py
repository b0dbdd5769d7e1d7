"""Stock transformers models under a plan: their loss, their attention, their kernels and the probes that check them."""
