"""The processes that run a suite against a built revision."""
