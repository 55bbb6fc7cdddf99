"""The user's model: describing it, loading it, feeding it and running it fast."""
