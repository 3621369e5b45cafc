"""What the chat APIs share. Each API adds a codec, which does no I/O."""
