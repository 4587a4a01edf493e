"""Which record goes into which batch of which rank. Pure logic: no torch, no threads, no I/O."""
