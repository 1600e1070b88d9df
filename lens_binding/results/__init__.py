"""What a study returns: how it is stored, and how it is shown."""
