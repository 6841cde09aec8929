"""Several ranks: starting them (`launch/`), their collectives, DDP and FSDP. Importing this loads no torch."""
