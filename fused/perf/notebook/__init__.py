"""What only notebooks need: selectors and offline exports."""
