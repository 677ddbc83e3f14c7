"""The calibration suite."""
