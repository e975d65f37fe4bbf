"""Lowering: turns the steps of a scheduled graph into tasks."""
