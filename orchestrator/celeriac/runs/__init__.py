"""Runs: their log, their turns, and the handle that users hold."""
