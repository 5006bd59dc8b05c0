"""What a plain run does not need. Each part is imported when it is asked for, and the folder can be deleted."""
