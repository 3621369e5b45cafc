"""Hosted services that make and edit images."""
