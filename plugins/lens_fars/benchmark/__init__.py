"""Eighteen kinds of reasoning, each in six forms. All the wording is model-written."""
