"""Users, their tokens, domains and keys, and the limits on what they send."""
