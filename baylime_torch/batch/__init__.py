"""Reading a batch of saved results together."""
