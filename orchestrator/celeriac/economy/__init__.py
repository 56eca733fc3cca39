"""Turns at half price, through the Message Batches API."""
