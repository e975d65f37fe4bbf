"""Whole jobs at their full size. They take gigabytes, so they run only when named."""
