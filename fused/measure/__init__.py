"""Taking measurements: the timer, worker processes and checkouts."""
