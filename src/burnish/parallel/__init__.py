"""Spreading one model over several processes: the mesh of ranks, FSDP2 and tensor parallelism."""
