"""Estimates of memory and time."""
