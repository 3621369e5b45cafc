"""Hosted services that read images and video."""
