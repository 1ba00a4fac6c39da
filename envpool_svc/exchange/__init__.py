"""What the parent and its workers share. Nothing here is public."""
