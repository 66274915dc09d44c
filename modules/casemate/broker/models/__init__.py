"""Calls to model providers: what they ask the provider to do, and what they cost."""
