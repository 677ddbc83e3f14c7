"""From other tools' files and ours to the one results table."""
