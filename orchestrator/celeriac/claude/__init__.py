"""Requests to Claude, its streams, its stop reasons, its errors and its prices."""
