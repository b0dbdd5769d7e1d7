"""Any torch optimizer on the shards that the ZeRO engine holds."""
