"""Tokenised sources on disk."""
