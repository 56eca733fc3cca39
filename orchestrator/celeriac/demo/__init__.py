"""The demo: an agent that sets reminders, with three real tools."""
