"""Optional: conversations, chat templates, fine-tuning examples, and grading answers."""
