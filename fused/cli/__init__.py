"""The `fused` command. A subcommand parses and prints, and imports what it needs when it runs."""
