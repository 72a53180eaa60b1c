"""Turns the contours of a structure set into runs on the grid of its pair."""
