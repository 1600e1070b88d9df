"""Discourses in which entities have attributes: generated, or read from a file."""
