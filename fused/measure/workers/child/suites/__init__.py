"""The kinds of suite. Each is imported only by a worker that runs it."""
