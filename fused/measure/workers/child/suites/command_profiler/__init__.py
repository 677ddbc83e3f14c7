"""Put on the path of a command whose Python is to be profiled."""
