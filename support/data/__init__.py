"""From users' files to rows of tokens. May import support/published/, and never support/runs/."""
