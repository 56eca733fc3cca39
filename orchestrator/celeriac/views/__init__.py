"""What operators are shown, worked out once for the terminal and for the web."""
