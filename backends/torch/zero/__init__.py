"""ZeRO stages 0 to 3, MiCS and offload in one engine. `parameter.py` names the states of a tensor."""
