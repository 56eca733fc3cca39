"""A turn: from the last round's results, through Claude, to the next round. Start at `turn.py`."""
