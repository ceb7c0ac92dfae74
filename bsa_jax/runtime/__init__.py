"""Devices, precision, caches and storage."""
