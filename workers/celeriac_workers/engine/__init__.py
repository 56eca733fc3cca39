"""Claims, timers, rounds, limits and the rescuer, over opaque jobs in Redis."""
