"""From a row's columns to a document, a conversation, a pair or a prompt."""
