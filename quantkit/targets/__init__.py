"""Declarations of each chip's arithmetic, and the planner that applies one to a graph."""
