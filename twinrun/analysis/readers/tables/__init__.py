"""Rows of named values: CSV and JSON."""
