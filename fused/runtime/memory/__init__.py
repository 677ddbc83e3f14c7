"""The arena: its plan, the plan's independent check, and its pages."""
