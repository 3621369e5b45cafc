"""Hosted speech services, and what a live conversation needs of the local engines."""
