"""Tools: their definition, their schema, and running one call."""
