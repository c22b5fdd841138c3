"""Conversations as ids with a loss mask, by a chat template. docs/chat.md gives the rules."""
