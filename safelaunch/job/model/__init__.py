"""Sizing a model without loading or downloading its weights."""
