"""Private: what the parent and its workers share."""
