"""A file for each page, and one for each part of a run's page that has logic of its own."""
