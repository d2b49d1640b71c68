"""Readers of users' recipe files and calibration data."""
