"""Scripts for developers, which the wheel does not carry."""
