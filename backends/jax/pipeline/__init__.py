"""Pipeline parallelism, for the decoder and for modules of the user's own."""
