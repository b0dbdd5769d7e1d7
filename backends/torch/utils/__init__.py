"""Private torch and transformers calls, reversible patches, trees of tensors, streams and random generators."""
