"""Explaining points and texts, and searching for backdoor triggers."""
