"""Runs in Redis. Nothing else above the engine knows an op or a key."""
