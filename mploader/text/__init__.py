"""Vocabularies, tokenizers and other text transforms."""
