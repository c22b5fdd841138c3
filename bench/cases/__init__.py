"""What is compared with what, and the targets."""
