"""Reading what release 0.1 stored: its exports, and its runs in Redis. Nothing else knows that format."""
