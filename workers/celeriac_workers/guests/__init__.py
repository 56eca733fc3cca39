"""Where users' code runs. Whatever it does there should harm only its own call."""
