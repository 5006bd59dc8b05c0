"""Optional: generated tasks and files of boards, as data."""
