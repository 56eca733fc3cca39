"""A private Redis, for when no URL is given."""
