"""Runs jobs on Celery workers. Knows nothing of conversations, Claude or the API key."""
