"""What a child process gets of its parent. Nothing here is public."""
