"""Turning a real run into a test."""
