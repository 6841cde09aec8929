"""From a record to token ids and their loss mask, through the chat template."""
