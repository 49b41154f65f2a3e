"""Downloading, and the reading of users' files, whatever they hold."""
