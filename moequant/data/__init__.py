"""From a user's files to rows of token ids."""
